"""From what a user types after --data to a Dataset."""

import glob
import re
from pathlib import Path

from imgcls_jax import terminal
from imgcls_jax.data import catalogue, folders, label_csv, npz, records, tfrecord
from imgcls_jax.data.cache import cached
from imgcls_jax.data.dataset import Dataset
from imgcls_jax.data.decode import Shape
from imgcls_jax.data.published import PUBLISHED
from imgcls_jax.data.source import Example, Source
from imgcls_jax.errors import UserError
from imgcls_jax.options import ReadOptions, check_image_size

SAMPLE = "fashion_mnist_sample"
_TFDS_NAME = re.compile(r"[a-z]\w*(/[\w.-]+)?(:[\d.*]+)?", re.ASCII)


def load_dataset(
    data: str | Path, reading: ReadOptions | None = None, size: int | Shape | None = None
) -> Dataset:
    """Every split of `data`, at `size`: pixels a side, a whole shape, or None to choose."""
    check_image_size(None if isinstance(size, tuple) else size)
    name, reading = canonical_name(data), reading or ReadOptions()
    return cached(name, open_source(name, reading), reading, size)


def canonical_name(data: str | Path) -> str:
    """A name that means the same from any working folder."""
    if not str(data):
        raise UserError("--data is empty. Give a data set's name or a path.")
    return str(data) if _is_name(data) else str(Path(data).expanduser().absolute())


def open_source(data: str | Path, reading: ReadOptions) -> Source:
    if data == SAMPLE:
        return npz.source(Path(__file__).with_name(f"{SAMPLE}.npz"), ReadOptions())
    if _is_name(data):
        if Path(data).exists():
            terminal.say(f"Using the published {data}. For your own files, write ./{data}.")
        return catalogue.source(str(data), reading)
    path = Path(data).expanduser()
    if (path / "dataset_info.json").is_file():
        return catalogue.prepared_source(path, reading)
    if path.is_dir():
        return _files_source(path, folders.walk(path), reading)
    if path.suffix.lower() in label_csv.SUFFIXES and path.exists():
        return label_csv.source(path, reading)
    if path.suffix.lower() == ".npz" and path.exists():
        return npz.source(path, reading)
    if tfrecord.is_tfrecord(path):
        return records.source(path.parent, [path], reading)
    if path.exists():
        return Source([path], lambda: iter([Example(path.name, path)]))
    return _pattern_source(path, reading)


def _is_name(data: str | Path) -> bool:
    if isinstance(data, Path):
        return False
    looks_like_one = _TFDS_NAME.fullmatch(data) and not Path(data.split("/")[0]).exists()
    return data == SAMPLE or data in PUBLISHED or bool(looks_like_one)


def _pattern_source(pattern: Path, reading: ReadOptions) -> Source:
    # The part that exists is taken literally: a working folder may have brackets in its name.
    root = next(parent for parent in pattern.parents if parent.exists())
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    paths = sorted(root / match for match in matches if not folders.is_clutter(Path(match).name))
    if not (paths := [path for path in paths if not path.is_dir()]):
        raise UserError(f"Nothing is at {pattern}. Check the path.")
    return _files_source(root, paths, reading)


def _files_source(root: Path, paths: list[Path], reading: ReadOptions) -> Source:
    stills = [path for path in paths if not path.name.lower().endswith(folders.VIDEO_SUFFIXES)]
    if videos := len(paths) - len(stills):  # a phone saves them among its photographs
        terminal.say(f"Not using the {videos:,} video{'s' * (videos > 1)} in {root}.")
    paths = stills
    packed = [path for path in paths if not folders.is_image(path) and tfrecord.is_tfrecord(path)]
    if not packed:
        return folders.source(root, paths)
    if image := next(filter(folders.is_image, paths), None):
        raise UserError(
            f"{root} has both images ({image.name}) and TFRecords ({packed[0].name}). "
            "Name a folder or a pattern that has only one kind."
        )
    return records.source(root, paths, reading)
