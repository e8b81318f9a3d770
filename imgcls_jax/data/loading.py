"""From what a user types after --data to a Dataset."""

import glob
import re
from contextlib import suppress
from pathlib import Path

from imgcls_jax.data import walking
from imgcls_jax.data.cache import cached
from imgcls_jax.data.dataset import Dataset
from imgcls_jax.data.decode import BANDS, FRAMES, Size, note_frames
from imgcls_jax.data.formats import (
    catalogue,
    folders,
    label_csv,
    listings,
    npz,
    records,
    table,
    tfrecord,
)
from imgcls_jax.data.formats.published import PUBLISHED
from imgcls_jax.data.labels import without_marks
from imgcls_jax.data.source import Example, Source, some_of, split_in, split_named
from imgcls_jax.errors import UserError
from imgcls_jax.options import Fit, ReadOptions, check_image_size
from imgcls_jax.runtime import terminal

SAMPLE = "fashion_mnist_sample"
_TFDS_NAME = re.compile(r"[a-z]\w*(/[\w.-]+)?(:[\d.*]+)?", re.ASCII)


def load_dataset(
    data: str | Path, reading: ReadOptions | None = None, size: Size = None, fit: Fit = "stretch"
) -> Dataset:
    """Every split of `data`, at `size`: pixels a side, both sides, a whole shape, or None."""
    return trusted(load_unchecked(data, reading or ReadOptions(), size, fit=fit))


def load_unchecked(
    data: str | Path,
    reading: ReadOptions,
    size: Size,
    bits: int | None = None,
    *,
    fit: Fit = "stretch",
    download: bool = True,
) -> Dataset:
    """`load_dataset`, whatever the doubts. It serves to find a stored run's own images again."""
    check_image_size(None if isinstance(size, tuple) else size)
    name = canonical_name(data)
    return cached(name, open_source(name, reading, download=download), reading, size, bits, fit)


def trusted(dataset: Dataset) -> Dataset:
    """Refuse data that may have been misread, and take no mark of a missing label for a class."""
    refuse_doubt(dataset.name, dataset.doubt)
    if count := dataset.remarks.get(BANDS):
        raise UserError(
            f"{dataset.name} has {count:,} arrays, each of which {BANDS}. Drop those bands."
        )
    note_frames(dataset.remarks.get(FRAMES, 0))
    return dataset if _is_name(dataset.name) else without_marks(dataset)


def refuse_doubt(data: str | Path, doubt: str | None) -> None:
    if doubt:
        raise UserError(f"Cannot use {data} as it is. {doubt}")


def canonical_name(data: str | Path) -> str:
    """A name that means the same from any working folder."""
    if not str(data):
        raise UserError("--data is empty. Give a data set's name or a path.")
    return str(data) if _is_name(data) else str(Path(data).expanduser().absolute())


def open_source(
    data: str | Path, reading: ReadOptions, *, download: bool = True, alone: bool = False
) -> Source:
    """With `alone`, no table or list beside the data is read, as suits images to be classified."""
    if data == SAMPLE:
        return npz.source(
            Path(__file__).with_name(f"{SAMPLE}.npz"), catalogue.without_names(reading)
        )
    if _is_name(data):
        if Path(data).exists():
            terminal.say(f"Using the published {data}. For your own files, write ./{data}.")
        return catalogue.source(str(data), reading, download)
    path = Path(data).expanduser()
    if (path / "dataset_info.json").is_file():
        return catalogue.prepared_source(path, reading)
    if path.is_dir():
        lists: list[Path] = []
        paths = walking.walk(path, lists)
        return _files_source(path, paths, None if alone else lists, reading)
    if path.suffix.lower() in table.SUFFIXES and path.exists():
        return label_csv.source(path, reading, alone=alone)
    if path.suffix.lower() == ".npz" and path.exists():
        return npz.source(path, reading)
    if tfrecord.is_tfrecord(path):
        return records.source(path.parent, [path], reading)
    if path.exists():
        return Source([path], lambda: iter([Example(path.name, path)]))
    root, paths = _matches(path)
    return _files_source(root, paths, None if alone else listings.split_lists_near(root), reading)


def _is_name(data: str | Path) -> bool:
    if isinstance(data, Path):
        return False
    looks_like_one = _TFDS_NAME.fullmatch(data) and not Path(data.split("/")[0]).exists()
    return data == SAMPLE or data in PUBLISHED or bool(looks_like_one)


def _matches(pattern: Path) -> tuple[Path, list[Path]]:
    # The part that exists is taken literally: a working folder may have brackets in its name.
    root = next(parent for parent in pattern.parents if parent.exists())
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    paths = sorted(root / match for match in matches if not walking.is_clutter(Path(match).name))
    if not (paths := [path for path in paths if not path.is_dir()]):
        raise UserError(f"Nothing is at {pattern}. Check the path.")
    return root, paths


def _files_source(
    root: Path, paths: list[Path], lists: list[Path] | None, reading: ReadOptions
) -> Source:
    stills = [path for path in paths if not str(path).lower().endswith(walking.VIDEO_SUFFIXES)]
    if videos := len(paths) - len(stills):  # a phone saves them among its photographs
        terminal.say(f"Not using the {videos:,} video{'s' * (videos > 1)} in {root}.")
    paths = stills
    packed = [path for path in paths if not walking.is_image(path) and tfrecord.is_tfrecord(path)]
    if not packed:
        return _folder_source(root, paths, lists, reading)
    if image := next(filter(walking.is_image, paths), None):
        raise UserError(
            f"{root} has both images ({image.name}) and TFRecords ({packed[0].name}). "
            "Name a folder or a pattern that has only one kind."
        )
    return records.source(root, paths, reading)


def _folder_source(
    root: Path, paths: list[Path], lists: list[Path] | None, reading: ReadOptions
) -> Source:
    """By its folders, or by its table if a flag names a column of one."""
    if lists is None:
        return folders.source(root, paths, [], reading)
    stems = {path.stem for path in paths} if lists else set()
    lists = [x for x in lists if x.stem not in stems or split_named(x.stem)]  # not captions
    key = reading.label_key or reading.group_key or reading.split_column
    if key and (path := _table_with(key, lists, reading)):
        listed = label_csv.source(path, reading)
        return listed if reading.label_key else folders.labelled(root, listed, reading)
    beside = listings.split_lists_near(root.absolute().parent)
    return folders.source(root, paths, list(dict.fromkeys([*lists, *beside])), reading)


def _table_with(key: str, lists: list[Path], reading: ReadOptions) -> Path | None:
    """The one in which that column varies. A train.csv brings its val.csv and test.csv along."""

    def has_column(path: Path) -> bool:
        with suppress(UserError):  # it is no table
            found = table.read_table(path, reading.image_key)
            return (place := found.find(key)) is not None and len(set(found.column(place))) > 1
        return False

    tables = [x for x in lists if x.suffix.lower() in table.SUFFIXES and has_column(x)]
    tables = [x for x in tables if split_in(x.stem) == "train"] or tables
    if len(tables) > 1:
        raise UserError(f"{some_of(tables)} each have a column {key}. Give one table as the data.")
    return next(iter(tables), None)
