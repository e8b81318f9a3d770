"""Writing any source as TFRecord files that TensorFlow reads."""

import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from imgcls_jax.data import decode
from imgcls_jax.data.formats import tfrecord
from imgcls_jax.data.formats.records import DIGEST_KEY, GROUP_KEY, PICTURE_KEY, example_class
from imgcls_jax.data.identity import Identity, identify
from imgcls_jax.data.image import JPEG_FORMATS, UnknownDepth, is_upright, open_image, read_image
from imgcls_jax.data.loading import open_source, refuse_doubt
from imgcls_jax.data.source import (
    Example,
    Problem,
    name_classes,
    refuse_or_skip,
    say_how,
    set_aside,
)
from imgcls_jax.errors import UserError
from imgcls_jax.options import ReadOptions, Schema
from imgcls_jax.runtime import outputs, terminal

KEYS = {  # of the image, the label and the id
    "standard": ("image/encoded", "image/class/label", "image/filename"),
    "landmark": ("image_raw", "landmark_id", "id"),
}


def pack(
    data: str | Path,
    out: Path,
    *,
    schema: Schema = "standard",
    records_per_file: int = 10_000,
    compress: bool = False,
    reading: ReadOptions | None = None,
) -> dict[str, Any]:
    """Write the folder `out`, whole or not at all. Returns what went into it."""
    outputs.check_new(out)
    if records_per_file < 1:
        raise UserError(f"--records-per-file must be at least 1, not {records_per_file}.")
    reading = reading or ReadOptions()
    source = open_source(data, reading)
    refuse_doubt(data, source.doubt())  # records would hide the signs
    say_how(data, source.how())
    classes = _number_classes(source.read())

    def write(bits: int | None) -> dict[str, Any]:
        serialize = partial(_serialize, schema=schema, classes=classes, bits=bits)
        problems: list[Problem] = []
        with outputs.filled(out) as draft:
            records = set_aside(decode.map_examples(serialize, source.read()), problems)
            counts = _write(draft, records, records_per_file, compress)
            refuse_or_skip(problems, reading.skip_bad)
            if not counts:
                raise UserError(f"{data} has no image that can be read.")
            written = len(list(draft.iterdir()))
        return {"records": dict(counts), "files": written, "skipped": len(problems)}

    try:
        return write(None)
    except UnknownDepth:
        return write(decode.choose_bits(source.read()))


def _number_classes(items: Iterable[Example | Problem]) -> dict[Any, tuple[int, str]]:
    """Each label's number and name. Labels that are all numbers already keep theirs."""
    names = name_classes(
        {x.label: x.label_name for x in items if isinstance(x, Example) and x.label is not None}
    )
    numeric = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", str(label)) for label in names)
    return {
        label: (int(label) if numeric else place, name)
        for place, (label, name) in enumerate(names.items())
    }


def _serialize(
    example: Example, schema: Schema, classes: dict, bits: int | None
) -> tuple[str, bytes]:
    image_key, label_key, id_key = KEYS[schema]
    message = example_class()()
    features = message.features.feature
    if isinstance(bands := example.image, np.ndarray) and bands.shape[2] in (2, 4):
        if schema == "landmark":
            raise ValueError(f"has {bands.shape[2]} bands, which a JPEG cannot hold")
        content, identity = bands.tobytes(), identify(example, bands, None, bands)
        for key, side in zip(("height", "width", "depth"), bands.shape, strict=True):
            features[key].int64_list.value.append(side)
    else:
        content, identity = _encode(example, schema == "landmark", bits)
    features[image_key].bytes_list.value.append(content)
    # These let a run know its own images, and keep a group together.
    notes = {DIGEST_KEY: identity.digest, PICTURE_KEY: identity.picture, GROUP_KEY: example.group}
    for key, note in notes.items():
        if note is not None:
            features[key].bytes_list.value.append(note.encode(errors="backslashreplace"))
    features[id_key].bytes_list.value.append(example.id.encode(errors="backslashreplace"))
    if example.label is not None:
        number, name = classes[example.label]
        features[label_key].int64_list.value.append(number)
        features["image/class/text"].bytes_list.value.append(name.encode(errors="backslashreplace"))
    return example.split, message.SerializeToString(deterministic=True)


def _encode(example: Example, jpeg_only: bool, bits: int | None) -> tuple[bytes, Identity]:
    """The original if any decoder would show it as we do, or else a clean copy."""
    content = read_image(example)
    image = open_image(content)
    is_plain = image.format in JPEG_FORMATS and image.mode in ("L", "RGB") and is_upright(image)
    if is_plain:
        image.draft(None, (1, 1))  # its pixels are not needed
    # This also proves that all of it decodes.
    cleaned, identity = decode.cleaned(example, content, image, bits)
    if is_plain and isinstance(content, bytes):
        return content, identity
    file = io.BytesIO()
    cleaned.info.clear()
    if jpeg_only:
        cleaned.save(file, "JPEG", quality=95, subsampling=0)
    else:  # over twice as fast as the usual compression, for half as many bytes again
        cleaned.save(file, "PNG", compress_type=zlib.Z_RLE)
    return file.getvalue(), identity


def _write(
    folder: Path, records: Iterable[tuple[str, bytes]], per_file: int, compress: bool
) -> Counter[str]:
    counts: Counter[str] = Counter()
    open_files: dict[str, Any] = {}
    with ExitStack() as stack, terminal.progress() as bar:
        stack.callback(lambda: [file.close() for file in open_files.values()])
        for split, record in records:
            if counts[split] % per_file == 0:
                if split in open_files:
                    open_files[split].close()
                path = folder / f"{split}-{counts[split] // per_file:05}.tfrecord"
                open_files[split] = gzip.open(f"{path}.gz", "wb") if compress else path.open("wb")  # noqa: SIM115
            open_files[split].write(tfrecord.frame(record))
            counts[split] += 1
            bar(counts.total(), f"packed {counts.total():,} images")
    return counts
