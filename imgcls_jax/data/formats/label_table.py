"""A table that names image files, or holds their pixels, with those for the other splits."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from imgcls_jax.data.formats import listings, parquet, pixel_table, rows
from imgcls_jax.data.formats.archives import is_archive
from imgcls_jax.data.formats.locating import Locate, Nearby, NoImages, find_images
from imgcls_jax.data.formats.table import Table, is_submission, read_table, split_of_table
from imgcls_jax.data.source import Example, Items, Problem, Source
from imgcls_jax.data.split_names import HELD_OUT, split_in, split_named, words_in
from imgcls_jax.errors import some_of
from imgcls_jax.options import ReadOptions
from imgcls_jax.runtime.text import unguard

_FILLERS = {"label", "labels", "labeled", "labelled", "with", "ground", "truth", "small"}


class Listed(NamedTuple):
    meaning: rows.Meaning
    items: Items  # one for each row

    def files(self) -> set[Path]:
        return {x.image for x in self.items if isinstance(x, Example) and isinstance(x.image, Path)}

    def has_images(self) -> bool:
        found = (x.image for x in self.items if isinstance(x, Example))
        return any(not isinstance(x, Path) or os.path.exists(x) for x in found)  # noqa: PTH110

    def has_classes(self) -> bool:
        return len(set(self.meaning.labels.values) - {None}) > 1


def source(path: Path, reading: ReadOptions, *, alone: bool = False) -> Source:
    """Unless `alone`, with the official split from any tables or lists beside it."""
    nearby = Nearby(path.parent)
    return source_of(read_listed(path, reading, nearby), reading, nearby, alone=alone)


def source_of(main: Listed, reading: ReadOptions, nearby: Nearby, *, alone: bool = False) -> Source:
    path, items, doubt = main.meaning.table.path, main.items, main.meaning.doubt
    near = [] if alone or reading.ignores_splits else listings.split_lists_near(path.parent)
    others = [other for other in near if other.name != path.name]
    used: list[str] = []
    unused: list[str] = []
    if split_of_table(path) == "train" and not (alone or reading.ignores_splits):
        others = _family(path, near := others)
        for other, more in _held_out(main, others, reading, nearby):
            items, used = items + more, [*used, os.path.relpath(other, nearby.root)]
        held_out = (x for x in near if split_in(x.stem) in HELD_OUT)
        unused = [x.name for x in held_out if os.path.relpath(x, nearby.root) not in used]
    elif not split_in(path.stem):
        items, unclear, used = listings.with_listed_splits(items, others)
        doubt = doubt or unclear
    packed = [] if main.has_images() else filter(is_archive, path.parent.iterdir())
    if names := some_of(x.name for x in packed):
        raise NoImages(f"The images of {path} are not there. Unpack {names}, or give the folder.")
    if is_submission(path):
        doubt = "It is a sample submission, whose labels are made up. Give the training table."
    examples = [item for item in items if isinstance(item, Example)]
    doubt = doubt or rows.doubt_of_labels({str(x.label) for x in examples if x.label})
    images = [example.image for example in examples if isinstance(example.image, Path)]
    how = f"the table {os.path.relpath(path, nearby.root)}, with {main.meaning.how}"
    how += f"; splits from {some_of(used)}" * bool(used)
    how += f"; no labels are taken from {some_of(unused)}" * bool(unused)
    return Source([path, *others, *images], lambda: iter(items), lambda: doubt, lambda: how)


def read_listed(path: Path, reading: ReadOptions, nearby: Nearby, guess: bool = True) -> Listed:
    is_parquet = parquet.is_parquet(path)
    table = parquet.read_table([path]) if is_parquet else read_table(path, reading.image_key)
    if (place := pixel_table.find_pixels(table, reading.image_key)) is not None:
        table, images = pixel_table.images_in(table, place, reading)
        meaning = rows.interpret(table, place, reading, guess=guess)
        return Listed(meaning, list(rows.labelled(meaning, images)))
    place, locate = find_images(table, reading.image_key, nearby)
    meaning = rows.interpret(table, place, reading, guess=guess)
    images = list(_files(table, place, locate))
    if not reading.split_key:
        images = _with_splits_of_folders(images, meaning.labels.values, nearby.root)
    if split_named(folder := path.parent.name) and path.parent != nearby.root:
        images = [x._replace(id=f"{folder}/{x.id}") for x in images]  # each split may have a 1.jpg
    return Listed(meaning, list(_without_conflicts(table, rows.labelled(meaning, images))))


def _files(table: Table, place: int, locate: Locate) -> Iterator[Example | Problem]:
    for row, name in enumerate(map(unguard, table.column(place))):
        if not name:
            yield Problem(table.place_of(row), "has no path")
        elif file := locate(name):
            yield Example(name.replace("\\", "/"), file)
        else:
            reason = f"names {name}, which several folders have; give its folder"
            yield Problem(table.place_of(row), reason)


def _without_conflicts(
    table: Table, items: Iterator[Example | Problem]
) -> Iterator[Example | Problem]:
    first_mention: dict[str, tuple[int, Example]] = {}
    for row, item in enumerate(items):
        if isinstance(item, Example):
            first_row, first = first_mention.setdefault(item.id, (row, item))
            if first_row != row and first != item:
                line = table.rows[first_row][0]
                conflict = f"gives {item.id} another label, split or group than line {line}"
                conflict += "; multi-label data is not supported" * (first.label != item.label)
                item = Problem(table.place_of(row), conflict)
        yield item


def _with_splits_of_folders(images: Items, labels: Sequence[str | None], root: Path) -> Items:
    """Rows whose files lie in train/ and in test/ have a split, also without a column for it."""
    paths = (str(getattr(image, "image", "")).removeprefix(f"{root}/") for image in images)
    folders = [path.rpartition("/")[0] for path in paths]
    found = {x for x, image in zip(folders, images, strict=True) if isinstance(image, Example)}
    shared = len(os.path.commonprefix([x.split("/") for x in found]))  # noqa: RUF071

    @cache
    def split_of(folder: str, label: str | None) -> str | None:
        """The outermost, since test/train/ has the test images of a class called train."""
        parts = folder.split("/")[shared:]
        return next(filter(None, (split_named(part) for part in parts if part != label)), None)

    splits = list(map(split_of, folders, labels))
    if len(set(splits)) < 2:
        return images
    return [x._replace(split=side or "train") for x, side in zip(images, splits, strict=True)]


def telling_words(name: str) -> list[str]:
    """Those that tell one table from another of the same split."""
    return [word for word in words_in(name) if not split_in(word) and word not in _FILLERS]


def _family(path: Path, others: list[Path]) -> list[Path]:
    """val.csv and test.csv for a train.csv, and test/metadata.csv for train/metadata.csv."""
    family, folder = [x for x in others if x.parent == path.parent], path.parent
    for other in sorted(folder.parent.glob("*/")) if split_in(folder.name) == "train" else ():
        is_numbered_alike = re.findall(r"\d+", other.name) == re.findall(r"\d+", folder.name)
        if is_numbered_alike and telling_words(other.name) == telling_words(folder.name):
            family += sorted(other.glob(f"*{path.suffix}"))
    held_out = (x for x in dict.fromkeys(family) if split_of_table(x) in HELD_OUT)
    return [x for x in held_out if telling_words(x.name) == telling_words(path.name)]


def _held_out(
    main: Listed, paths: list[Path], reading: ReadOptions, nearby: Nearby
) -> Iterator[tuple[Path, Items]]:
    """Those that have labels. A contest's have none, though they have other columns."""
    meaning = main.meaning
    if meaning.is_guess and meaning.labels.places:
        reading = replace(reading, label_key=meaning.table.titles[meaning.labels.places[0]])
    for path in paths:
        with suppress(NoImages):
            other, side = read_listed(path, reading, nearby, guess=False), split_of_table(path)
            files, labels = other.files(), other.meaning.labels.values
            # Without its own images, its numbers would name training images.
            is_new = 2 * len(files & main.files()) <= len(files)
            kinds = set(labels)
            are_ids = len(kinds) == len(labels) and not kinds <= set(meaning.labels.values)
            if other.has_classes() and other.has_images() and is_new and not are_ids:
                yield path, [item._replace(split=str(side)) for item in other.items]
