"""Which column of a table names the images, and the file that each name means."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path

from imgcls_jax.data.formats.folder_signs import holds_companions, holds_lists, holds_samples
from imgcls_jax.data.formats.table import PATH_COLUMNS, Table, is_index, split_of_table
from imgcls_jax.data.split_names import split_in
from imgcls_jax.data.walking import Finder, is_image, names_below, walk
from imgcls_jax.errors import UserError
from imgcls_jax.runtime.text import unguard

SAMPLED_ROWS = 40

Find = Callable[[str], list[int]]  # places among the images nearby
Locate = Callable[[str], Path | None]  # None for a name that fits several files


class NoImages(UserError):
    """No column of a table names files."""


class Nearby:
    """The images below `root`, or below those of its `folders`. They are listed only if needed.

    `side` is the split that is looked for, if a table's name does not say.
    """

    def __init__(self, root: Path, folders: list[Path] | None = None, side: str | None = None):
        self.root, self.side, self._folders = root, side, [root] if folders is None else folders
        self.finder = cache(self._finder)

    @cached_property
    def paths(self) -> list[Path]:
        found: list[Path] = []
        for folder in self._folders:
            with suppress(OSError):
                found += filter(is_image, walk(folder, []))
        return [x for x in found if not any(map(holds_companions, self.folders_of(x)))]

    def folders_of(self, path: Path) -> tuple[str, ...]:
        return path.parts[len(self.root.parts) : -1]

    def side_of(self, place: int) -> str | None:
        return side_of_folders(self.folders_of(self.paths[place]))

    def _finder(self, spell: Callable[[str], str]) -> Finder:
        return Finder(list(map(spell, names_below(self.root, self.paths))))


def find_images(table: Table, key: str | None, nearby: Nearby) -> tuple[int, Locate]:
    """The column whose values name files: by their paths, or else by the ends of those."""
    usual, by_path = table.find(key, PATH_COLUMNS), partial(_respelled, table.path.parent)
    rows = table.rows[:: len(table.rows) // SAMPLED_ROWS + 1]
    places = {usual, *range(table.width * (not key))} - {None}
    samples = {x: {unguard(cells[x]) for _, cells in rows} - {""} for x in places if x is not None}

    def rank(place: int) -> tuple:
        """Bare numbers may be a row's index, so their column's name must speak for it."""
        title, are_numbers = table.titles[place], all(map(str.isdecimal, samples[place]))
        is_other = are_numbers and not re.search("im(a?g|$)|file|photo|pic", title, re.I)
        return are_numbers, is_index(title), is_other, place != usual

    varied = (x for x in samples if 2 * len(samples[x]) > len(rows) or x == usual)
    samples = {x: samples[x] for x in sorted(varied, key=rank)}
    for place, names in samples.items():
        if any(os.path.isfile(by_path(name)) for name in names):  # noqa: PTH113 (it never raises)
            return place, by_path
    for images, find in _ways_to_find(table.path, nearby) if samples else ():
        for place, names in samples.items():
            locate = _on_its_side(table.path, images, find, names)
            if 2 * sum(bool(locate(name)) for name in names) > len(names):
                return place, partial(_only_file, images, locate, by_path)
    for place, names in samples.items():
        if place == usual or any(map(is_image, names)):
            return place, by_path
    raise NoImages(
        f"{table.path} has no column called {key or 'path'}, and none that names files. "
        f"{table.columns_in_words} Name the columns with --image-key and --label-key."
    )


def _ways_to_find(table: Path, nearby: Nearby) -> Iterator[tuple[Nearby, Find]]:
    """The strictest first. One way serves a whole column, or cat/1.jpg would do for dog/1.jpg."""

    def find(images: Nearby, spell: Callable[[str], str], parts: int, name: str) -> list[int]:
        ending = "/".join(name.replace("\\", "/").split("/")[-parts:])
        return images.finder(spell).find(spell(ending))

    folder = Path(os.path.normpath(table.absolute().parent))
    beside: list[Path] = []
    with suppress(OSError):
        beside = [x for x in folder.parent.glob("*/") if x != folder and holds_samples(x.name)]
    outer = Nearby(folder.parent, None if holds_lists(folder.name) else beside, nearby.side)
    for images in (nearby, outer) if nearby.root == table.parent else (nearby,):
        for spell in (str, as_a_spreadsheet_keeps_it):
            for parts in (0, 3, 2, 1):  # 0 is all
                yield images, partial(find, images, spell, parts)


def _on_its_side(table: Path, images: Nearby, find: Find, samples: set[str]) -> Find:
    """train/ and test/ may both count from 0, and a missing image of one is not the other's."""
    own = images.side or split_of_table(table)
    barred = "train" if images.side == "test" else "test" if own in ("train", "validation") else ""

    def own_of(places: list[int]) -> list[int]:
        return [x for x in places if own and images.side_of(x) == own]

    is_strict = any(len(places := find(name)) > 1 and own_of(places) for name in samples)

    def allowed(name: str) -> list[int]:
        places = [x for x in find(name) if images.side_of(x) != barred]
        return own_of(places) or ([] if is_strict else places)

    return allowed


def _only_file(images: Nearby, find: Find, by_path: Locate, name: str) -> Path | None:
    places = find(name)
    return None if len(places) > 1 else images.paths[places[0]] if places else by_path(name)


@cache
def side_of_folders(folders: tuple[str, ...]) -> str | None:
    return next(filter(None, map(split_in, reversed(folders))), None)


def as_a_spreadsheet_keeps_it(name: str) -> str:
    """It takes 007 for the number 7, and Windows does not tell capitals from small letters."""
    return re.sub(r"(?<![^/])0*(\d+)(\.0+$)?(?=$|\.)", r"\1", name.lower())


def _respelled(folder: Path, name: str) -> Path:
    """The file, also if the table was written on a system that spells paths another way."""
    if name.isascii() and "\\" not in name:
        return folder / name
    slashed = name.replace("\\", "/")
    spellings = [name, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))]
    candidates = [folder / spelling for spelling in spellings]
    return next(filter(os.path.exists, candidates), candidates[1])
