"""From what a user types after --data to a Dataset."""

import re
from pathlib import Path

from imgcls_jax.data.cache import cached
from imgcls_jax.data.dataset import Dataset
from imgcls_jax.data.decode import BANDS, FRAMES, Size, note_frames
from imgcls_jax.data.formats import arrays, catalogue
from imgcls_jax.data.formats.published import PUBLISHED
from imgcls_jax.data.labels import without_marks
from imgcls_jax.data.opening import open_path
from imgcls_jax.data.source import Source, say_how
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
    dataset = cached(name, open_source(name, reading, download=download), reading, size, bits, fit)
    if not _is_name(name) and not dataset.doubt:
        say_how(data, dataset.how, dataset.splits.tolist())
    return dataset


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
        path = Path(__file__).with_name(f"{SAMPLE}.npz")
        return arrays.source(path, [path], catalogue.without_names(reading))
    if _is_name(data):
        if Path(data).exists():
            terminal.say(f"Using the published {data}. For your own files, write ./{data}.")
        return catalogue.source(str(data), reading, download)
    return open_path(Path(data).expanduser(), reading, alone)


def _is_name(data: str | Path) -> bool:
    if isinstance(data, Path):
        return False
    looks_like_one = _TFDS_NAME.fullmatch(data) and not Path(data.split("/")[0]).exists()
    return data == SAMPLE or data in PUBLISHED or bool(looks_like_one)
