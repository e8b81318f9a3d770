"""Arrays of images and labels in an .npz file."""

import zipfile
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from imgcls_jax.data.formats.columns import find_splits
from imgcls_jax.data.formats.pixels import (
    MOST_BANDS,
    RAW_SHAPE_ADVICE,
    doubt_of_order,
    full_scale,
    has_channels_first,
    to_uint8,
    unflatten,
)
from imgcls_jax.data.source import Example, Problem, Source, split_in
from imgcls_jax.errors import UserError
from imgcls_jax.options import ReadOptions

MAX_BYTES = 16 * 2**30  # of all arrays, which are read whole
IMAGE_KEYS = ("x", "images", "image", "imgs", "data", "features")
LABEL_KEYS = ("y", "labels", "label", "targets", "target")


def source(path: Path, reading: ReadOptions) -> Source:
    doubts: list[str | None] = []  # found while reading, which is too slow to do again for them

    def read() -> Iterator[Example | Problem]:
        try:
            arrays = _load(path)
            doubts.append(doubt_of_order(_examples(arrays, reading, []), reading.raw_shape))
            yield from _examples(arrays, reading, doubts)
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"Cannot use {path}: {error}.") from error

    def doubt() -> str | None:
        if not doubts:
            deque(read(), maxlen=0)
        return next(filter(None, doubts), None)

    return Source([path], read, doubt)


def _load(path: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to over {MAX_BYTES >> 30} GiB; use TFRecords")
    with np.load(path) as arrays:
        try:
            return dict(arrays)
        except ValueError as error:
            if "allow_pickle" in str(error):  # unpickling would run code from the file
                raise ValueError("it holds Python objects; save numbers or strings") from None
            raise


def _examples(
    arrays: dict[str, np.ndarray], reading: ReadOptions, doubts: list[str | None]
) -> Iterator[Example | Problem]:
    images = _by_split(arrays, reading.image_key, IMAGE_KEYS)
    labels = _by_split(arrays, reading.label_key, LABEL_KEYS)
    found = ", ".join(arrays)
    if not images:
        raise ValueError(f"its arrays are {found}; name two with --image-key and --label-key")
    stacks = [arrays[key] for key in images.values()]
    is_binary = all(
        x.dtype.kind in "iu" and x.min(initial=0) >= 0 and x.max(initial=0) <= 1 for x in stacks
    )
    white = 1 if is_binary else full_scale(stacks)
    class_names = arrays.get("class_names")
    why = f"has no label array among {found}; name it with --label-key"
    groups = _by_split(arrays, reading.group_key, ())
    used = {*images.values(), *labels.values(), *groups.values(), "class_names"}
    for split, key in images.items():
        stack = _as_stack(arrays[key], key, reading)
        values = _as_labels(arrays[labels[split]]) if split in labels else [None] * len(stack)
        if len(values) != len(stack):
            raise ValueError(f"{key} has {len(stack)} images for {len(values)} labels")
        columns = {x: array for x, array in arrays.items() if array.shape == (len(stack),)}
        kin = _texts(columns[groups[split]]) if groups.get(split) in columns else None
        wanted = {reading.split_column} if reading.split_column else columns.keys() - used
        others = {x: _texts(columns[x]) for x in columns if x in wanted and len(images) == 1}
        sides, doubt = find_splits(others, reading)
        for chosen, present in ((reading.group_key, kin), (reading.split_column, others)):
            if chosen and not present:
                doubts.append(f"It has no array {chosen} with a value an image, among {found}.")
        doubts.append(doubt)
        for index, (image, label) in enumerate(zip(stack, values, strict=True)):
            name, id = None, f"{key}/{index}"
            if not (side := sides[index] if sides else split):
                yield Problem(id, "has a split other than train, val or test")
                continue
            if class_names is not None and isinstance(label, int):
                if not 0 <= label < len(class_names):
                    raise ValueError(f"the label {label} is not a place in class_names")
                name = _text(class_names[label].item())
            group = kin[index] if kin else None
            yield Example(id, to_uint8(image, white), label, side, name, why, group=group)


def _texts(column: np.ndarray) -> list[str]:
    return list(map(_text, column.tolist()))


def _by_split(arrays: Mapping, chosen: str | None, usual: tuple[str, ...]) -> dict[str, str]:
    """The key for each split, from names such as x, x_train and test_images."""

    def stem(key: str) -> str:
        return "_".join(word for word in key.lower().split("_") if not split_in(word))

    keys: dict[str, str] = {}
    for key in arrays:
        split = split_in(key) or "train"
        matches = stem(key) in ((stem(chosen),) if chosen else usual)
        if matches and keys.setdefault(split, key) != key:
            raise ValueError(
                f"it has both {keys[split]} and {key}; choose with --image-key or --label-key"
            )
    return keys


def _as_stack(images: np.ndarray, key: str, reading: ReadOptions) -> np.ndarray:
    """(n, height, width, channels)."""
    if images.ndim == 2 and reading.raw_shape:
        images = unflatten(images, reading.raw_shape)
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim == 4 and has_channels_first(images.shape[1:]):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] > MOST_BANDS or 0 in images.shape[1:]:
        raise ValueError(
            f"{key} has shape {images.shape}, not (n, height, width) or (n, height, width, "
            f"channels) with up to {MOST_BANDS} channels; for flat rows give {RAW_SHAPE_ADVICE}"
        )
    return images


def _as_labels(labels: np.ndarray) -> list:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1:
        raise ValueError(
            f"labels of shape {labels.shape} are neither one an image nor one-hot; "
            "multi-label data is not supported"
        )
    if labels.dtype.kind in "SU":
        return [_text(label) or None for label in labels.tolist()]
    if labels.dtype.kind not in "biuf" or not (
        np.isfinite(labels).all() and (labels % 1 == 0).all()
    ):
        raise ValueError("labels must be whole numbers or strings")
    return [int(label) for label in labels.tolist()]


def _text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
