"""Arrays of images and labels in .npz or .npy files."""

import re
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from imgcls_jax.data import unread
from imgcls_jax.data.formats.columns import find_splits
from imgcls_jax.data.formats.pixels import (
    MOST_BANDS,
    RAW_SHAPE_ADVICE,
    doubt_of_order,
    full_scale,
    has_channels_first,
    likely_shape,
    to_uint8,
    unflatten,
)
from imgcls_jax.data.source import Example, Problem, Source
from imgcls_jax.data.split_names import split_in
from imgcls_jax.data.walking import names_below
from imgcls_jax.errors import UserError, some_of
from imgcls_jax.options import ReadOptions

MAX_BYTES = 16 * 2**30  # of an .npz, which is read whole
MOST_FILES = 32
IMAGE_KEYS = ("x", "images", "image", "imgs", "data", "features")
LABEL_KEYS = ("y", "labels", "label", "targets", "target")

Keys = dict[str, str]  # by split


def is_array(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def source(data: Path, paths: list[Path], reading: ReadOptions) -> Source:
    """`data` is one of `paths`, or their folder."""
    doubts: list[str | None] = []  # found while reading, which is too slow to do again for them
    keys: list[str] = []

    def read() -> Iterator[Example | Problem]:
        try:
            arrays = _load_all(data if data.is_dir() else data.parent, paths)
            images, labels = _choose(arrays, reading)
            used = *images.values(), *labels.values()
            is_unused = data.suffix.lower() == ".npy" and data.stem not in used
            if is_unused and not reading.image_key and np.ndim(arrays.get(data.stem, 0)) > 1:
                images = _by_split(arrays, data.stem, ())  # the user named X_cropped.npy, not X.npy
            keys[:] = [*images.values(), *labels.values()]
            examples = partial(_examples, arrays, images, labels, reading)
            doubts.append(doubt_of_order(examples([]), reading.raw_shape))
            yield from examples(doubts)
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"Cannot use {data}: {error}.") from error

    def doubt() -> str | None:
        if not doubts:
            deque(read(), maxlen=0)
        return next(filter(None, doubts), None)

    def how() -> str:
        doubt()
        return f"the arrays {', '.join(keys)}"

    return Source(paths, read, doubt, how)


def _load_all(root: Path, paths: list[Path]) -> dict[str, np.ndarray]:
    """Of several files, each gives its name to its arrays: train/x.npy holds train_x."""
    if len(paths) > MOST_FILES:
        raise ValueError("it has an array for each image; save them as PNG, or stack them into one")
    arrays = {}
    for path, name in zip(paths, names_below(root, paths), strict=True):
        for key, array in _load(path).items():
            is_alone = len(paths) == 1 and key
            own = "" if key == "arr_0" else key
            arrays[key if is_alone else f"{name[:-4].replace('/', '_')}_{own}".strip("_")] = array
    return arrays


def _load(path: Path) -> dict[str, np.ndarray]:
    unread.refuse(path)
    try:
        if path.suffix.lower() == ".npy":
            return {"": np.asarray(np.load(path, mmap_mode="r"))}
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to over {MAX_BYTES >> 30} GiB; use .npy files")
        with np.load(path) as arrays:
            return dict(arrays)
    except ValueError as error:
        if re.search("allow_pickle|Python objects", str(error)):  # unpickling would run its code
            raise ValueError(f"{path.name} holds Python objects; save numbers or strings") from None
        raise


def _choose(arrays: dict[str, np.ndarray], reading: ReadOptions) -> tuple[Keys, Keys]:
    """The images' and the labels' key for each split."""
    stacks = [key for key, array in arrays.items() if array.ndim > 2]
    images = _by_split(arrays, reading.image_key, IMAGE_KEYS)
    if not images and not reading.image_key and len(stacks) == len(arrays) == 1:
        images = {"train": stacks[0]}
    if not images:
        found = some_of(arrays, 20)
        raise ValueError(f"its arrays are {found}; name two with --image-key and --label-key")
    return images, _by_split(arrays, reading.label_key, LABEL_KEYS)


def _examples(
    arrays: dict[str, np.ndarray],
    images: Keys,
    labels: Keys,
    reading: ReadOptions,
    doubts: list[str | None],
) -> Iterator[Example | Problem]:
    found = some_of(arrays, 20)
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
        sides, doubt, _ = find_splits(others, reading)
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


def _by_split(arrays: Mapping, chosen: str | None, usual: tuple[str, ...]) -> Keys:
    """The key for each split, from names such as x, x_train and test_images."""

    def words(key: str) -> list[str]:
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?i:^[xy](?=train|test|val))()", r"\g<0>_", key)
        return re.findall(r"[^\W_]+", spaced.lower())

    stems = {key: [word for word in words(key) if not split_in(word)] for key in arrays}
    wanted = [[x for x in words(chosen) if not split_in(x)]] if chosen else [[x] for x in usual]
    matches = [key for key, stem in stems.items() if stem in wanted]
    if not chosen:  # a longer name, such as kmnist_train_imgs
        matches = matches or [key for key, stem in stems.items() if stem[-1:] in wanted]
    keys: Keys = {}
    for key in matches:
        if keys.setdefault(split := split_in(" ".join(words(key))) or "train", key) != key:
            raise ValueError(
                f"it has both {keys[split]} and {key}; choose with --image-key or --label-key"
            )
    return keys


def _as_stack(images: np.ndarray, key: str, reading: ReadOptions) -> np.ndarray:
    """(n, height, width, channels)."""
    if images.ndim == 2 and (shape := reading.raw_shape or likely_shape(images, None)):
        images = unflatten(images, shape)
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
