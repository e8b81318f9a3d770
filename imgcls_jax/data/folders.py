"""A folder of class folders, with or without train/, val/ and test/ above them."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from imgcls_jax.data.source import SPLIT_NAMES, Example, Problem, Source

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"}
    | {".ppm", ".pgm", ".pbm"}
)
# Any other file is expected to be an image, and is reported if it is not.
_TEXT_SUFFIXES = (
    *(".txt", ".md", ".rst", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".html", ".log"),
    *(".ini", ".py", ".ipynb", ".sh", ".pbtxt", ":zone.identifier"),
)
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "icon\r", "readme", "license"}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER or name.lower().endswith(_TEXT_SUFFIXES)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """Every file below `folder` but clutter, in a fixed order, following links but not loops."""
    if (real := folder.resolve()) in above:
        return []
    found = []
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.is_dir() and not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER:
            found += walk(folder / entry.name, above | {real})
        elif not is_clutter(entry.name):
            found.append(folder / entry.name)
    return found


def source(root: Path, paths: list[Path]) -> Source:
    def read() -> Iterator[Example | Problem]:
        # macOS spells accents and Hangul in other code points than the systems it shares with.
        depth = len(root.parts)
        names = [unicodedata.normalize("NFC", "/".join(path.parts[depth:])) for path in paths]
        has_splits = _has_splits([name.lower().split("/") for name in names])
        for path, name in zip(paths, names, strict=True):
            folders, split = name.split("/")[:-1], "train"
            if has_splits:
                if not folders or folders[0].lower() not in SPLIT_NAMES:
                    yield Problem(name, "is outside the train, val and test folders")
                    continue
                split = SPLIT_NAMES[folders.pop(0).lower()]
            label = folders[0] if folders else None
            yield Example(name, path, label, split, why_unlabelled="is not in a class folder")

    return Source(paths, read)


def _has_splits(paths: list[list[str]]) -> bool:
    """A class may be called "train", but it has images directly in it and others beside it."""
    tops = {parts[0] for parts in paths if len(parts) > 1}
    nested = {parts[0] for parts in paths if len(parts) > 2}
    return bool(nested & SPLIT_NAMES.keys()) or ("train" in tops and tops <= SPLIT_NAMES.keys())
