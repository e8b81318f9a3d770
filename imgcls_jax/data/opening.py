"""Which format a path holds: from a file, a folder or a pattern to a Source."""

import glob
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from imgcls_jax.data import unread, walking
from imgcls_jax.data.formats import (
    archives,
    arrays,
    catalogue,
    folders,
    label_table,
    listings,
    parquet,
    records,
    table,
    tfrecord,
)
from imgcls_jax.data.formats.choosing import choose_table, held_out_labels
from imgcls_jax.data.formats.published import did_you_mean
from imgcls_jax.data.source import Example, Source
from imgcls_jax.data.split_names import split_named
from imgcls_jax.errors import UserError, some_of
from imgcls_jax.options import ReadOptions
from imgcls_jax.runtime import terminal


def open_path(path: Path, reading: ReadOptions, alone: bool) -> Source:
    """With `alone`, no table or list beside the images is read."""
    if (path / "dataset_info.json").is_file() and not any(path.glob("*.arrow")):
        return catalogue.prepared_source(path, reading)
    if path.is_dir():
        lists: list[Path] = []
        paths = walking.walk(path, lists)
        return _several(path, paths, lists, reading, alone)
    if not path.exists():
        root, paths = _matches(path)
        return _several(root, paths, listings.split_lists_near(root), reading, alone)
    if archives.is_archive(path):
        return _unpacked(path, [path], reading, alone)
    if parquet.is_parquet(path) and parquet.has_images(path):
        return parquet.source(path.parent, [path], reading)
    if path.suffix.lower() in table.SUFFIXES or parquet.is_parquet(path):
        return label_table.source(path, reading, alone=alone)
    if arrays.is_array(path):
        has_labels_beside = path.suffix.lower() == ".npy" and not alone
        paths = sorted(path.parent.glob("*.npy")) if has_labels_beside else [path]
        return arrays.source(path, paths, reading)
    if tfrecord.is_tfrecord(path):
        return records.source(path.parent, [path], reading)
    unread.refuse(path)
    return Source([path], lambda: iter([Example(path.name, path)]))


def _matches(pattern: Path) -> tuple[Path, list[Path]]:
    # The part that exists is taken literally: a working folder may have brackets in its name.
    root = next(parent for parent in pattern.parents if parent.exists())
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    paths = sorted(root / match for match in matches if not walking.is_clutter(Path(match).name))
    ignored = {x for x in {path.parent for path in paths} if _is_in_ignored(x, root)}
    paths = [path for path in paths if path.parent not in ignored]
    if not (paths := [path for path in paths if not path.is_dir()]):
        hint = did_you_mean(pattern.relative_to(root).parts[0], root)
        raise UserError(f"Nothing is at {pattern}. {hint}Check the path.")
    return root, paths


def _is_in_ignored(folder: Path, root: Path) -> bool:
    return folder != root and (walking.is_ignored(folder) or _is_in_ignored(folder.parent, root))


def _several(
    root: Path, paths: list[Path], lists: list[Path], reading: ReadOptions, alone: bool
) -> Source:
    others = [path for path in paths if not walking.is_image(path)]
    has_images = len(others) < len(paths) if alone else walking.are_mainly_images(paths)
    in_parquet = list(filter(parquet.is_parquet, others))
    tables = lists + [x for x in in_parquet if has_images or not parquet.has_images(x)]
    if not has_images and (source := _of_many_images(root, others, tables, reading, alone)):
        return source
    videos = list(filter(walking.is_video, others))
    packed = list(filter(archives.is_archive, others))  # most often, what the folder came from
    for kind, unused in (("video", videos), ("archive", packed)):
        if count := len(unused):
            terminal.say(f"Not using the {count:,} {kind}{'s' * (count > 1)} in {root}.")
    unwanted = {*videos, *packed}
    paths = [path for path in paths if path not in unwanted] if unwanted else paths
    tables = [] if alone else _without_captions(tables, paths)
    if listed := _by_table(root, paths, tables, reading):
        return listed
    if found := next(filter(tfrecord.is_tfrecord, others), None):
        raise UserError(
            f"{root} has both images and TFRecords ({found.name}). "
            "Name a folder or a pattern that has only one kind."
        )
    if alone:
        return replace(folders.source(root, paths, [], reading), how=lambda: "image files")
    beside = listings.split_lists_near(root.absolute().parent)
    lists = list(dict.fromkeys([*(x for x in tables if x not in in_parquet), *beside]))
    return folders.source(root, paths, lists, reading, partial(held_out_labels, root, lists))


def _of_many_images(
    root: Path, paths: list[Path], lists: list[Path], reading: ReadOptions, alone: bool
) -> Source | None:
    """Of files that each hold many images."""
    kinds = {
        records.source: list(filter(tfrecord.is_tfrecord, paths)),
        parquet.source: [x for x in paths if parquet.is_parquet(x) and x not in lists],
        arrays.source: list(filter(arrays.is_array, paths)),
    }
    found = {read: some for read, some in kinds.items() if some}
    if len(found) > 1:
        raise UserError(
            f"{root} has data in several formats: {some_of(x[0].name for x in found.values())}. "
            "Name a file, a folder or a quoted pattern that has only one."
        )
    if records.source in found:  # so that a file which is too damaged to be known is reported
        return records.source(root, [x for x in paths if _could_be_records(x)], reading)
    for read, some in found.items():
        return read(root, some, reading)
    if packed := list(filter(archives.is_archive, paths)):
        with suppress(UserError):
            if listed := choose_table(root, lists, reading):
                return listed
        return _unpacked(root, [*packed, *lists], reading, alone)
    return choose_table(root, lists, reading) if alone else None  # a table may hold the pixels


def _could_be_records(path: Path) -> bool:
    return not archives.is_archive(path) and not walking.is_video(path)


def _unpacked(data: Path, paths: Sequence[Path], reading: ReadOptions, alone: bool) -> Source:
    folder = archives.unpacked(data, paths)
    lists: list[Path] = []
    inside = [x for x in walking.walk(folder, lists) if not archives.is_archive(x)]
    source = _several(folder, inside, lists, reading, alone)
    return replace(source, name_of=lambda x: str(x).replace(str(folder), str(data), 1))


def _without_captions(lists: list[Path], paths: list[Path]) -> list[Path]:
    stems = {path.stem for path in paths if walking.is_image(path)} if lists else set()
    return [x for x in lists if x.stem not in stems or split_named(x.stem)]


def _by_table(
    root: Path, paths: list[Path], lists: list[Path], reading: ReadOptions
) -> Source | None:
    """If a flag names a column of one, or the folders are no classes."""
    if not lists:
        return None
    has_classes = bool(reading.class_level) or folders.has_classes(root, paths)
    if reading.label_key or not has_classes:
        return choose_table(root, lists, reading)
    if reading.group_key or reading.split_column:
        listed = choose_table(root, lists, reading, guess=False)
        return listed and folders.labelled(root, listed, reading)
    return None
