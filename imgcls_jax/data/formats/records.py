"""Images and labels out of the tf.train.Example records in TFRecord files."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from imgcls_jax.data import unread
from imgcls_jax.data.formats.pixels import (
    RAW_SHAPE_ADVICE,
    doubt_of_order,
    full_scale,
    to_uint8,
    unflatten,
)
from imgcls_jax.data.formats.tfrecord import Damage, read_records
from imgcls_jax.data.source import Example, Problem, Source, set_aside
from imgcls_jax.data.split_names import split_in, splits_of_files
from imgcls_jax.errors import UserError
from imgcls_jax.options import ReadOptions

IMAGE_KEYS = ("image/encoded", "image_raw", "image", "img_raw", "img", "image_bytes", "encoded")
LABEL_KEYS = ("image/class/label", "label", "landmark_id", "class", "target", "image/label")
NAME_KEYS = ("image/class/text", "label_name", "class_name", "label_text")
ID_KEYS = ("id", "image/filename", "filename", "file_name", "image_name")
SPLIT_KEYS = ("split", "subset", "partition", "set", "image/split")
DIGEST_KEY, PICTURE_KEY, GROUP_KEY = "imgcls/digest", "imgcls/picture", "imgcls/group"
HEIGHT_KEYS = ("height", "image/height", "rows")
WIDTH_KEYS = ("width", "image/width", "cols")
_ENCODED_STARTS = (
    b"\xff\xd8\xff\xe0",
    b"\xff\xd8\xff\xe1",
    b"\xff\xd8\xff\xdb",
    b"\x89PNG",
    b"RIFF",
)
_RARER_STARTS = (b"\xff\xd8", b"GIF8", b"BM", b"II*\0", b"MM\0*", b"P5", b"P6")

Features = Mapping[str, Any]


def source(root: Path, paths: list[Path], reading: ReadOptions) -> Source:
    names = [path.relative_to(root).as_posix() for path in paths]
    splits = splits_of_files(names)

    def read() -> Iterator[Example | Problem]:
        for path, name, split in zip(paths, names, splits, strict=True):
            if unread.describe(path) == unread.POINTER:
                unread.refuse(path)
            yield from parse_all(read_records(path), name, split, reading)

    def doubt() -> str | None:
        return doubt_of_groups(read(), reading) or doubt_of_order(read(), reading.raw_shape)

    return Source(paths, read, doubt, lambda: "TFRecords")


def doubt_of_groups(items: Iterable[Example | Problem], reading: ReadOptions) -> str | None:
    if reading.group_key and any(x.group is None for x in set_aside(items, [])):
        return f"Not every record has a feature called {reading.group_key}."
    return None


def example_class() -> Any:
    from tensorflow_datasets.proto import tf_example_pb2  # slow to import, and often not needed

    return tf_example_pb2.Example


def parse_all(
    records: Iterable[bytes | Damage], file_name: str, split: str, reading: ReadOptions
) -> Iterator[Example | Problem]:
    from google.protobuf.message import DecodeError

    parse = example_class().FromString
    for index, record in enumerate(records):
        place = f"{file_name}#{index}"
        if isinstance(record, Damage):
            yield Problem(place, record.reason, split)
            continue
        try:
            yield _example(parse(record).features.feature, place, split, reading)
        except DecodeError:
            yield Problem(place, "is not a tf.train.Example", split)
        except _UnknownSchema as error:
            if index == 0:  # it would be the same for every record
                raise UserError(f"{file_name} {error}.") from None
            yield Problem(place, str(error), split)
        except ValueError as error:
            yield Problem(place, str(error), split)


class _UnknownSchema(ValueError):
    pass


def _example(features: Features, place: str, split: str, reading: ReadOptions) -> Example:
    keys = ", ".join(sorted(features))
    values = _values(features, (reading.image_key,) if reading.image_key else IMAGE_KEYS)
    if not values:
        raise _UnknownSchema(
            f"has no {reading.image_key or 'usual image key'}. Its keys are {keys}. "
            "Name them with --image-key and --label-key"
        )
    labels = _values(features, (reading.label_key,) if reading.label_key else LABEL_KEYS)
    label = _label(labels)
    why = f"has no single label among its keys, {keys}; name one with --label-key"
    if len(labels) > 1 and label is None:
        why = "has several labels, but multi-label data is not supported"
    # A label that the user has named is taken as it is.
    names = [] if reading.label_key or label is None else _values(features, NAME_KEYS)
    ids = _values(features, ID_KEYS)
    groups = _values(features, (reading.group_key or GROUP_KEY,))
    return Example(
        id=_text(ids[0]) if ids else place,
        image=_image(values, features, reading),
        label=label,
        split=_split(features, reading) or split,
        label_name=_text(names[0]) if names else None,
        why_unlabelled=why,
        digest=_digest(features, DIGEST_KEY),
        picture=_digest(features, PICTURE_KEY),
        group=_text(groups[0]) if groups else None,
    )


def _split(features: Features, reading: ReadOptions) -> str | None:
    """The record's own, if it has a feature for that."""
    named = (reading.split_column,) if reading.split_column else SPLIT_KEYS
    values = [] if reading.ignores_splits else _values(features, named)
    split = split_in(_text(values[0])) if values else None
    if not split and (values or reading.split_column):
        key = next((key for key in named if key in features), named[0])
        raise _UnknownSchema(
            f"has no train, val or test in its feature {key}. To ignore that, add --split-key none"
        )
    return split


def _digest(features: Features, key: str) -> str | None:
    text = next(map(_text, _values(features, (key,))), "")
    return text if re.fullmatch("[0-9a-f]{16}", text) else None


def _values(features: Features, keys: tuple[str, ...]) -> Any:
    """The list under the first of `keys` that the record has."""
    for key in keys:
        if key in features and (kind := features[key].WhichOneof("kind")):
            return getattr(features[key], kind).value
    return []


def _label(values: Any) -> int | str | None:
    if len(values) > 1:
        is_one_hot = sorted(set(values)) == [0, 1] and sum(values) == 1
        return list(values).index(1) if is_one_hot else None
    if values and isinstance(values[0], bytes):
        return _text(values[0]) or None
    return int(values[0]) if values and float(values[0]).is_integer() else None


def _image(values: Any, features: Features, reading: ReadOptions) -> bytes | np.ndarray:
    """Encoded bytes as they are, or raw pixels in their shape."""
    is_bytes = isinstance(values[0], bytes)
    if is_bytes and len(values) > 1:
        raise ValueError(f"has {len(values)} images, not one")
    if is_bytes and values[0].startswith(_ENCODED_STARTS):
        return values[0]
    flat = np.frombuffer(values[0], np.uint8) if is_bytes else np.array(values)
    for shape in _possible_shapes(features, reading):
        if flat.size == math.prod(shape):
            return unflatten(to_uint8(flat, full_scale([flat])), shape)
    if is_bytes and (values[0].startswith(_RARER_STARTS) or values[0][4:8] == b"ftyp"):
        return values[0]
    raise ValueError(
        f"has {flat.size:,} values that are neither an encoded image nor pixels of a known shape; "
        f"for raw pixels give {RAW_SHAPE_ADVICE}"
    )


def _possible_shapes(features: Features, reading: ReadOptions) -> list[tuple[int, ...]]:
    if reading.raw_shape:
        return [tuple(reading.raw_shape)]
    sides = [*_values(features, HEIGHT_KEYS), *_values(features, WIDTH_KEYS)]
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        return []
    depths = _values(features, ("depth", "channels", "image/channels")) or (1, 3)
    return [(*sides, depth) for depth in (1, 2, 3, 4) if depth in depths]


def _text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
