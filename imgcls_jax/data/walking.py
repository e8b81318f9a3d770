"""The files below a folder, and finding them by the names that lists give them."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from imgcls_jax.runtime import outputs

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    *(".heic", ".heif", ".hif", ".ppm", ".pgm", ".pbm"),
)
VIDEO_SUFFIXES = (".mov", ".mp4", ".mp", ".m4v", ".3gp", ".avi", ".mkv", ".webm")
LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".lst", ".list")
MOST_FIGURES = 8
# Any other file is expected to be an image, and is reported if it is not.
_TEXT_SUFFIXES = (
    *LIST_SUFFIXES,
    *(".md", ".rst", ".xml", ".yaml", ".yml", ".html", ".log", ".ini", ".py", ".ipynb", ".sh"),
    *(".pbtxt", ".aae", ".xmp", ":zone.identifier"),
)
_CLUTTER_FOLDERS = {"__macosx", "__pycache__", "@eadir"}
_CLUTTER_FILES = {"thumbs.db", "icon\r", "readme", "license"}


def is_clutter(name: str) -> bool:
    name = name.lower()
    return name.startswith(".") or name in _CLUTTER_FILES or name.endswith(_TEXT_SUFFIXES)


def is_ignored(folder: Path) -> bool:
    name = folder.name.lower()
    return name.startswith(".") or name in _CLUTTER_FOLDERS or outputs.is_output(folder)


def is_video(path: Path) -> bool:
    return path.name.lower().endswith(VIDEO_SUFFIXES)


def is_image(name: str | Path) -> bool:
    return str(name).lower().endswith(IMAGE_SUFFIXES)


def are_mainly_images(paths: Iterable[Path]) -> bool:
    """A few pictures beside a download's data files are its figures."""
    return len(list(islice(filter(is_image, paths), MOST_FIGURES + 1))) > MOST_FIGURES


def is_list(name: str) -> bool:
    return name.lower().endswith(LIST_SUFFIXES) and not name.startswith(".")


def walk(folder: Path, lists: list[Path], above: frozenset[Path] = frozenset()) -> list[Path]:
    """Every file below `folder` but clutter, in a fixed order, following links but not loops.

    Text files that may list images are appended to `lists`.
    """
    if (real := folder.resolve()) in above:
        return []
    found = []
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        path = folder / entry.name
        if entry.is_dir():
            found += [] if is_ignored(path) else walk(path, lists, above | {real})
        elif not is_clutter(entry.name):
            found.append(path)
        elif is_list(entry.name) and entry.is_file():
            lists.append(path)
    return found


def names_below(root: Path, paths: Sequence[Path]) -> list[str]:
    """In one spelling. macOS writes accents and Hangul in other code points than other systems."""
    depth = len(root.parts)
    return [unicodedata.normalize("NFC", "/".join(path.parts[depth:])) for path in paths]


def without_extension(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


class Finder:
    """Finds files by a name that may lack the extension, and lack or add folders at its start."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._whole: dict[str, list[int]] = defaultdict(list)
        self._endings: dict[str, list[int]] = defaultdict(list)
        for place, name in enumerate(names):
            whole, *others = _endings(name)
            self._whole[whole].append(place)
            for ending in others:
                self._endings[ending].append(place)

    def find(self, name: str) -> list[int]:
        """The places of all that fit it equally well."""
        whole, *others = _endings(name)
        candidates = self._whole.get(whole), self._endings.get(whole), *map(self._whole.get, others)
        places = next(filter(None, candidates), [])
        if len(places) > 1 and is_image(name):
            extension = name[name.rindex(".") :]
            return [x for x in places if self._names[x].endswith(extension)] or places
        return places


def _endings(name: str) -> list[str]:
    """a/b/c, b/c and c, for a/b/c.jpg."""
    parts = without_extension(unicodedata.normalize("NFC", name)).replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
