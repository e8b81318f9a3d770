"""A table of images and their labels, and optionally their splits and groups."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imgcls_jax.data.formats import columns, listings
from imgcls_jax.data.formats.folder_signs import holds_companions
from imgcls_jax.data.formats.table import PATH_COLUMNS, Table, read_table, unguard
from imgcls_jax.data.labels import doubt_of_several, doubt_of_spelling
from imgcls_jax.data.source import (
    Example,
    Problem,
    Source,
    some_of,
    split_in,
    split_named,
    words_in,
)
from imgcls_jax.data.walking import Finder, is_image, names_below, walk
from imgcls_jax.errors import UserError
from imgcls_jax.options import ReadOptions

LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "target")
SAMPLED_ROWS = 40

Locate = Callable[[str], Path | None]  # None for a name that fits several files
Items = list[Example | Problem]


class Labels(NamedTuple):
    values: Sequence[str | None]
    places: Sequence[int]  # of the columns that they come from
    why_unlabelled: str = "has an empty label"
    doubt: str | None = None


def source(path: Path, reading: ReadOptions, *, alone: bool = False) -> Source:
    """Unless `alone`, with the official split from any tables or lists beside it."""
    items, doubt = read_items(read_table(path, reading.image_key), reading)
    others = [] if alone or reading.ignores_splits else listings.split_lists_near(path.parent)
    others = [other for other in others if other.name != path.name]
    if split_in(path.stem) == "train":
        items += _held_out_tables(path, others, reading)
    elif not split_in(path.stem):
        items, unclear = listings.with_listed_splits(items, others)
        doubt = doubt or unclear
    examples = [item for item in items if isinstance(item, Example)]
    labels = {str(example.label) for example in examples if example.label}
    doubt = doubt or doubt_of_spelling(labels) or doubt_of_several(labels)
    images = [example.image for example in examples if isinstance(example.image, Path)]
    return Source([path, *others, *images], lambda: iter(items), lambda: doubt)


def read_items(table: Table, reading: ReadOptions) -> tuple[Items, str | None]:
    """An example or a problem for each row, and any doubt about the table as a whole."""
    image, locate = _find_images(table, reading)
    names = [unguard(cell) for cell in table.column(image)]
    labels = _find_labels(table, image, reading)
    group, split = (table.find(key) for key in (reading.group_key, reading.split_column))
    named = {reading.group_key: group, reading.split_column: split}
    absent = [key for key, place in named.items() if key and place is None]
    unused = set(range(table.width)) - {image, group, *labels.places}
    titles = table.header or [f"number {place + 1}" for place in range(table.width)]
    candidates = sorted(unused) if split is None else [split]
    found = columns.find_splits({titles[x]: table.column(x) for x in candidates}, reading)
    splits = found.splits or _splits_in_paths(names, labels.values, reading)
    groups = [None] * len(names) if group is None else table.column(group)

    def rows() -> Iterator[Example | Problem]:
        first_mention: dict[str, tuple[int, Example]] = {}
        for (line, cells), name, label, side, kin in zip(
            table.rows, names, labels.values, splits, groups, strict=True
        ):
            place = f"{table.path.name} line {line}"
            if any(cells[table.width :]):
                yield Problem(
                    place, f"has more cells than the header; quote any {table.delimiter!r}"
                )
            elif not name:
                yield Problem(place, "has no path")
            elif side is None:
                yield Problem(place, "has a split other than train, val or test")
            elif kin == "":
                yield Problem(place, f"has no {reading.group_key}", side)
            elif not (file := locate(name)):
                yield Problem(place, f"names {name}, which several folders have; give its folder")
            else:
                id, why = name.replace("\\", "/"), labels.why_unlabelled
                example = Example(id, file, label, side, why_unlabelled=why, group=kin)
                first_line, first = first_mention.setdefault(id, (line, example))
                conflict = f"gives {name} another label, split or group than line {first_line}"
                conflict += "; multi-label data is not supported" * (first.label != label)
                yield example if first == example else Problem(place, conflict)

    missing = absent and f"It has no column called {absent[0]}. {table.columns_in_words}"
    return list(rows()), missing or labels.doubt or found.doubt


def _find_images(table: Table, reading: ReadOptions) -> tuple[int, Locate]:
    """The column whose values name files: by their paths, or else by their names alone."""
    folder, usual = table.path.parent, table.find(reading.image_key, PATH_COLUMNS)
    others = [] if reading.image_key else range(table.width)
    candidates = dict.fromkeys([*([] if usual is None else [usual]), *others])
    rows = table.rows[:: len(table.rows) // SAMPLED_ROWS + 1]
    samples = {x: {unguard(cells[x]) for _, cells in rows} - {""} for x in candidates}
    samples = {x: names for x, names in samples.items() if 2 * len(names) > len(rows) or x == usual}

    def by_path(name: str) -> Path:
        return _respelled(folder, name)

    @cache
    def files_nearby() -> tuple[list[Path], Finder]:
        paths = []
        with suppress(OSError):
            paths = list(filter(is_image, walk(folder, [])))
        paths = [
            x for x in paths if not any(map(holds_companions, x.parts[len(folder.parts) : -1]))
        ]
        return paths, Finder(names_below(folder, paths))

    def by_name(name: str) -> Path | None:
        paths, finder = files_nearby()
        places = finder.find(name)
        if len(places) > 1:  # as when train/ and test/ both count from 0
            sides = (split_in(paths[x].parent.name) for x in places)
            own = split_in(table.path.stem)
            places = [
                x for x, side in zip(places, sides, strict=True) if own and side == own
            ] or places
        return None if len(places) > 1 else paths[places[0]] if places else by_path(name)

    for place, names in samples.items():
        if any(os.path.isfile(by_path(name)) for name in names):  # noqa: PTH113 (it never raises)
            return place, by_path
    # Bare numbers may be a row's index, so a column of fuller names goes first.
    for place, names in sorted(samples.items(), key=lambda x: all(map(str.isdecimal, x[1]))):
        if 2 * sum(bool(files_nearby()[1].find(name)) for name in names) > len(names):
            return place, by_name
    for place, names in samples.items():
        if place == usual or any(map(is_image, names)):
            return place, by_path
    raise UserError(
        f"{table.path} has no column called {reading.image_key or 'path'}, and none that names "
        f"files. {table.columns_in_words} Name the columns with --image-key and --label-key."
    )


def _find_labels(table: Table, image: int, reading: ReadOptions) -> Labels:
    place = table.find(reading.label_key, LABEL_COLUMNS)
    if not table.header and table.width == 2:
        place = 1 - image
    ticks = {x: columns.ticks(table.column(x)) for x in range(len(table.header)) if x != image}
    ticked = {x: values for x, values in ticks.items() if values is not None}
    one_hot = columns.one_hot_set({x: values.data for x, values in ticked.items()})
    classes = [table.header[x] for x in one_hot]
    if all(map(split_named, classes)):
        one_hot = []
    is_one_of_them = place in one_hot and len(one_hot) > 2
    if one_hot and not reading.label_key and (place is None or is_one_of_them):
        rows = np.ma.column_stack([ticked[x] for x in one_hot])
        is_clear = rows.data.any(1) & ~np.ma.getmaskarray(rows).any(1)
        values = [
            classes[x] if ok else None for x, ok in zip(rows.data.argmax(1), is_clear, strict=True)
        ]
        return Labels(values, one_hot, f"does not have one 1, and else 0, under {some_of(classes)}")
    if place is None:
        several = len(ticked) > 1 and (sum(ticked.values(), np.zeros(1)) > 1).any()
        why = f"has no label column among {', '.join(table.header)}; name it with --label-key"
        if several:
            why += ". Some rows tick several columns, but multi-label data is not supported"
        if not table.header:
            why = "is in a table with no header; head its columns path and label"
        return Labels([None] * len(table.rows), list(ticked), why)
    labels = Labels(list(map(cache(_label), table.column(place))), [place])
    if is_one_of_them:
        return labels._replace(
            doubt=f"{table.header[place]} is one of the one-hot columns {some_of(classes)}, which "
            "together give the classes. Leave out --label-key to read them all."
        )
    return labels._replace(places=[place, *one_hot])


def _splits_in_paths(
    names: Sequence[str], labels: Sequence[str | None], reading: ReadOptions
) -> Sequence[str]:
    """Rows whose files lie in train/ and in test/ have a split, also without a column for it."""

    @cache
    def split_of(folder: str, label: str | None) -> str | None:
        parts = (part for part in reversed(folder.split("/")) if part != label)
        return next(filter(None, map(split_named, parts)), None)

    folders = (name.replace("\\", "/").rpartition("/")[0] for name in names)
    splits = list(map(split_of, folders, labels))
    if len(set(splits)) < 2 or reading.split_key:
        return ["train"] * len(names)
    return [split or "train" for split in splits]


def _held_out_tables(path: Path, others: list[Path], reading: ReadOptions) -> Items:
    """The rows of val.csv and test.csv, beside a train.csv. A contest's have no labels."""

    def pattern(path: Path) -> list[str]:
        return [word for word in words_in(path.name) if not split_in(word)]

    items: Items = []
    for other in others:
        side = split_in(other.stem)
        if side in ("validation", "test") and (other.parent, pattern(other)) == (
            path.parent,
            pattern(path),
        ):
            with suppress(UserError):  # none of its columns names a file
                more, _ = read_items(read_table(other, reading.image_key), reading)
                examples = [item for item in more if isinstance(item, Example)]
                if len({x.label for x in examples}) > 1 and os.path.exists(str(examples[0].image)):  # noqa: PTH110
                    items += [item._replace(split=side) for item in more]
    return items


def _label(cell: str) -> str | None:
    if re.fullmatch(r"#(N/A|NAME\?|[A-Z/0]+!)", cell):  # a formula that failed
        return None
    # A column of whole numbers that has a gap, or has been formatted, is saved as 1.0, 2.0, ...
    whole = re.fullmatch(r"(-?\d+)[.,]0{1,2}", cell)
    return whole[1] if whole else unicodedata.normalize("NFC", unguard(cell)) or None


def _respelled(folder: Path, name: str) -> Path:
    """The file, also if the CSV was written on a system that spells paths another way."""
    if name.isascii() and "\\" not in name:
        return folder / name
    slashed = name.replace("\\", "/")
    spellings = [name, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))]
    candidates = [folder / spelling for spelling in spellings]
    return next(filter(os.path.exists, candidates), candidates[1])
