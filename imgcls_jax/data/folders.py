"""A folder of class folders, with or without train/, val/ and test/ above them."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from imgcls_jax import files
from imgcls_jax.data.source import Example, Source, split_in

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"}
    | {".heic", ".heif", ".hif", ".ppm", ".pgm", ".pbm"}
)
VIDEO_SUFFIXES = (".mov", ".mp4", ".mp", ".m4v", ".3gp", ".avi", ".mkv", ".webm")
# Any other file is expected to be an image, and is reported if it is not.
_TEXT_SUFFIXES = (
    *(".txt", ".md", ".rst", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".html", ".log"),
    *(".ini", ".py", ".ipynb", ".sh", ".pbtxt", ".aae", ".xmp", ":zone.identifier"),
)
_CLUTTER_FOLDERS = {"__macosx", "__pycache__", "@eadir"}
_CLUTTER_FILES = {"thumbs.db", "icon\r", "readme", "license"}


def is_clutter(name: str, is_folder: bool = False) -> bool:
    name = name.lower()
    if is_folder:
        return name.startswith(".") or name in _CLUTTER_FOLDERS
    return name.startswith(".") or name in _CLUTTER_FILES or name.endswith(_TEXT_SUFFIXES)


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
        if is_clutter(entry.name, entry.is_dir()):
            continue
        path = folder / entry.name
        if not entry.is_dir():
            found.append(path)
        elif not files.is_output(path):
            found += walk(path, above | {real})
    return found


def source(root: Path, paths: list[Path]) -> Source:
    def read() -> Iterator[Example]:
        # macOS spells accents and Hangul in other code points than the systems it shares with.
        depth = len(root.parts)
        names = [unicodedata.normalize("NFC", "/".join(path.parts[depth:])) for path in paths]
        folders = [tuple(name.split("/")[:-1]) for name in names]
        meanings = _interpret(set(folders))
        for path, name, folder in zip(paths, names, folders, strict=True):
            label, split, why = meanings[folder]
            yield Example(name, path, label, split, why_unlabelled=why)

    return Source(paths, read)


def _interpret(folders: set[tuple[str, ...]]) -> dict[tuple[str, ...], tuple[str | None, str, str]]:
    """For each folder with images: their label, their split, and why if they have no label."""
    tops = {folder[0] for folder in folders if folder}
    nested = {folder[0] for folder in folders if len(folder) > 1}
    splits = {top for top in tops if split_in(top)}
    # A class may be called "train" or "test tube", but has images directly in it, and neighbours.
    has_splits = bool(nested & splits) or tops == splits
    if has_splits and len(splits) == 1 and nested - splits:
        why = f"is in a layout where {splits.pop()} could be a class or a split; rename the folders"
        return dict.fromkeys(folders, (None, "train", why))

    def meaning(folder: tuple[str, ...]) -> tuple[str | None, str, str]:
        split: str | None = "train"
        if has_splits and folder:
            # An archive that was unpacked into a folder of its own name repeats that name.
            repeats = len(folder) > 2 and folder[0] == folder[1]
            split, folder = split_in(folder[0]), folder[1 + repeats :]
        if split is None:
            return None, "train", "is outside the train, val and test folders"
        return (folder[0] if folder else None), split, "is not in a class folder"

    return {folder: meaning(folder) for folder in folders}
