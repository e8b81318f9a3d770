"""Text files that list a data set's images: its official split, or labels that overrule folders."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from imgcls_jax.data.formats import columns
from imgcls_jax.data.formats.folder_signs import holds_lists
from imgcls_jax.data.formats.label_column import could_be_classes, is_attribute
from imgcls_jax.data.formats.table import MAX_BYTES, SUFFIXES, is_submission, read_text, simple
from imgcls_jax.data.source import Example, Items
from imgcls_jax.data.split_names import split_in, split_named, words_in
from imgcls_jax.data.walking import Finder, is_list
from imgcls_jax.errors import UserError, some_of
from imgcls_jax.options import ReadOptions

PROBED_LINES = 200
LONGEST_LINE = 1500  # a longer one has pixels or features
_SPLIT_FILES = {"split", "splits", "partition", "partitions", "folds"}
_CREDITS = re.compile(r"licen[sc]e|readme|credit|attribution|checksum|md5|sha\d", re.I)
_LABEL_NAMES = re.compile(r".*(label|class|categor|target|diagnos|species|breed).*|dx|level|grade")
_WAYS_OUT = (
    "Keep one list of paths for each split, such as train.txt and test.txt, or ignore the lists "
    "with --split-key none."
)


class Listing(NamedTuple):
    path: Path
    lines: list[list[str]]  # the cells of each
    places: list[list[int]]  # the images that each line names

    @property
    def header(self) -> list[str]:
        return [] if self.places[0] else self.lines[0]

    def columns(self) -> dict[str, list[str]]:
        """Of the lines that name an image, if all have as many cells."""
        rows = [cells for cells, found in zip(self.lines, self.places, strict=True) if found]
        if len({len(cells) for cells in rows}) != 1:
            return {}
        titles = self.header if len(self.header) == len(rows[0]) else [""] * len(rows[0])
        pairs = enumerate(zip(titles, zip(*rows, strict=True), strict=True), start=1)
        return {title or f"number {number}": list(values) for number, (title, values) in pairs}


def speaks_of_splits(path: Path) -> bool:
    return bool(split_in(path.stem) or _SPLIT_FILES & set(words_in(path.stem)))


def split_lists_near(folder: Path) -> list[Path]:
    """Those that are named for a split, in `folder` and in such subfolders as meta/."""
    found: list[Path] = []
    with suppress(OSError):  # it need not be ours to read
        entries = sorted(folder.iterdir())
        for inner in (x for x in entries if holds_lists(x.name) and x.is_dir()):
            found += sorted([*inner.glob("*.*"), *inner.glob("*/*.txt")])
        found += entries
    return [x for x in found if is_list(x.name) and speaks_of_splits(x) and x.is_file()]


def read_listings(paths: Sequence[Path], names: Sequence[str]) -> Iterator[Listing]:
    """Those of `paths` that list some of the images `names`, or are a split of as many."""
    finder = Finder(names) if paths else None
    for path in paths:
        is_no_list = _CREDITS.search(path.stem) or is_submission(path) or not is_list(path.name)
        if not finder or is_no_list or path.stat().st_size > MAX_BYTES:
            continue
        try:
            text = read_text(path)
        except UserError:  # an older code page, in which most file names are still the same
            text = path.read_text(encoding="latin-1")
        lines = list(filter(None, map(str.strip, text.splitlines())))
        if path.suffix.lower() == ".json":
            lines = re.findall(r'"([^"\n]+)"', text)
        probed = [line for line in lines[:PROBED_LINES] if len(line) <= LONGEST_LINE]
        named = [found[0] for line in probed if (found := _named(line, finder))]
        if named and 4 * len(set(named)) >= len(named):  # or else they are labels such as 0 to 9
            yield Listing(path, list(map(_cells, lines)), [_named(line, finder) for line in lines])
        elif _SPLIT_FILES & set(words_in(path.stem)) and 0 <= len(lines) - len(names) <= 2:
            yield Listing(path, list(map(_cells, lines)), [[]] * len(lines))  # by their numbers


def _cells(line: str) -> list[str]:
    if line.startswith("{"):  # the values of a line of JSON
        return [a or b for a, b in re.findall(r':\s*(?:"([^"]*)"|([\w.]+))', line)]
    delimiter = max(",;\t|", key=line.count)
    if delimiter not in line or len(line) > csv.field_size_limit():
        return line.split()
    return [x.strip() for x in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _named(line: str, finder: Finder) -> list[int]:
    """A name may have spaces in it. A bare number is a name only at the start of its line."""
    first, *others = _cells(line) or [""]
    names = line, *(x for x in others if not x.isdecimal()), first, line.rpartition(" ")[0]
    return next(filter(None, map(finder.find, names)), [])


def with_listed_splits(items: Items, paths: Sequence[Path]) -> tuple[Items, str | None, list[str]]:
    """Apply the official split, if `paths` give one. Also returns any doubt, and the lists used."""
    sides: dict[int, set[str]] = defaultdict(set)
    used, has_own = [], any(item.split != "train" for item in items)
    for listing in read_listings(paths, [item.id for item in items]):
        named = [found for found in listing.places if found]
        splits, doubt = _splits_of(listing, len(named))
        is_ambiguous = any(len({items[x].id for x in found}) > 1 for found in named)
        if has_own and (doubt or is_ambiguous):  # the folders or the column say it more clearly
            continue
        if doubt or (splits and is_ambiguous):
            cause = doubt or "Several files have each of its names."
            return (
                items,
                f"{listing.path} gives a split that cannot be followed. {cause} {_WAYS_OUT}",
                [],
            )
        used += [listing.path.name] * bool(splits)
        for found, side in zip(named, splits, strict=False):
            for place in found:
                sides[place].add(side)
    names = some_of(used)
    for place, some in sides.items():
        some |= {items[place].split} - {"train"}
        if "trainval" in some and some != {"trainval", "test"}:
            some -= {"trainval"} if len(some) > 1 else set()
        if len(some) > 1:
            return items, f"{names} put {items[place].id} in several splits. {_WAYS_OUT}", []
    chosen = {place: some.pop().replace("trainval", "train") for place, some in sides.items()}
    if set(chosen.values()) == {"train"} and len(chosen) < len(items) and not has_own:
        doubt = f"{names} lists some images for training, and no list the others. {_WAYS_OUT}"
        return items, doubt, []
    items = [x._replace(split=chosen[i]) if i in chosen else x for i, x in enumerate(items)]
    return items, None, used


def _splits_of(listing: Listing, count: int) -> tuple[Sequence[str], str | None]:
    """The split of each line that names an image: from a column, or else from the file's name."""
    table, path = listing.columns(), listing.path
    found = columns.find_splits({x: v for x, v in table.items() if not _is_label(x)}, ReadOptions())
    if found.splits and None not in found.splits:
        return [str(split) for split in found.splits], None
    loose = {split_named(cells[0]) for cells in listing.lines if len(cells) == 1} - {None}
    if found.splits or found.doubt or len(loose) > 1 or _SPLIT_FILES & set(words_in(path.stem)):
        sides = set(map(split_in, words_in(path.stem))) - {None}
        if found.splits or found.doubt or len(sides) != 1 or not count:
            return [], "It does not say train, val or test in the line of each image."
    if not (side := split_in(path.stem)) or 2 * count < len(listing.lines) - 1:
        return [], None
    return ["trainval" if "trainval" in simple(path.stem) else side] * count, None


def _is_label(title: str) -> bool:
    return bool(_LABEL_NAMES.fullmatch(simple(title)))


def doubt_of_other_labels(items: Items, paths: Sequence[Path], are_parts: bool) -> str | None:
    """Tables that disagree with the folders. With `are_parts`, any column may be the labels."""
    labels = [item.label if isinstance(item, Example) else None for item in items]
    listings = read_listings(paths, [item.id for item in items])
    rivals = [listing for listing in listings if _has_other_labels(listing, labels, are_parts)]
    listed = {place for listing in rivals for found in listing.places for place in found}
    if 4 * len(listed) < len(items) or not rivals:
        return None
    first, has_classes = rivals[0], len(set(labels) - {None}) > 1
    advice = (
        "write them to one CSV with the columns path, label and split, and give that as the data"
    )
    if first.path.suffix.lower() in SUFFIXES:
        advice = "give the table for training as the data"
        advice += ", or name their column with --label-key" * bool(first.header)
    return (
        f"Its images are listed in {some_of(x.path for x in rivals)}, with labels that are not "
        "their folders. "
        + f"The columns are {', '.join(first.header)}. " * bool(first.header)
        + f"If those are the classes, {advice}."
        + " If the folders are the classes, add --class-level 1." * has_classes
    )


def _has_other_labels(listing: Listing, labels: Sequence[object], are_parts: bool) -> bool:
    folders, has_rival = [labels[found[0]] for found in listing.places if found], False
    for title, values in listing.columns().items():
        kinds = set(values)
        if len(set(zip(values, folders, strict=True))) == len(kinds) == len(set(folders)) > 1:
            return False  # this column is the folders, under whatever names
        is_text = not all(re.fullmatch(r"[\d.,-]*", value) for value in kinds)
        is_likely = is_text and not is_attribute(title)
        is_likely = is_likely or _is_label(title) or are_parts or not listing.header
        has_rival = has_rival or (is_likely and could_be_classes(values))
    return has_rival
