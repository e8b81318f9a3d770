"""Many images to pixels of one shape. One that fails becomes a Problem."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, tee
from typing import NamedTuple, cast

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from imgcls_jax.data import unread
from imgcls_jax.data.identity import Identity, identify
from imgcls_jax.data.image import (
    FORMATS,
    MAX_PIXELS,
    UnknownDepth,
    bits_needed,
    clean,
    deep_samples,
    has_more_frames,
    is_deep,
    measure,
    narrowed,
    open_image,
    read_image,
    shape_of,
)
from imgcls_jax.data.parallel import map_in_order
from imgcls_jax.data.plain import decode_plain
from imgcls_jax.data.source import DENIED, Example, Problem, refuse_if_drive_failed, set_aside
from imgcls_jax.options import Fit
from imgcls_jax.runtime import terminal
from imgcls_jax.runtime.files import digest_of

LARGEST_KEPT_SIDE = 256
DEFAULT_SIZE = 64
FULL_RANGE = 0  # as `bits`: scale from all 16, and refuse an image that would be nearly black
FRAMES = "has more frames"
BANDS = "has more bands than the model takes"

Shape = tuple[int, int, int]
Size = int | tuple[int, int] | Shape | None  # a side, both, or the channels too. None: to be chosen


class Decoded(NamedTuple):
    example: Example
    pixels: bytes  # which go to another process faster than an array
    identity: Identity
    own_shape: Shape  # before it was resized
    remark: str | None = None  # FRAMES or BANDS


def first_shapes(items: Iterable[Example | Problem]) -> list[Shape]:
    """Of the first few images, from their headers."""
    return list(islice(set_aside(map(partial(_attempt, measure), items), []), 100))


def choose_shape(shapes: Sequence[Shape], size: int | None) -> Shape:
    """Grey if every image is. Without `size`, the images' own if they share a modest one."""
    (height, width), *others = {(height, width) for height, width, _ in shapes} or {(1, 1)}
    if size or others or max(height, width) > LARGEST_KEPT_SIDE:
        height = width = size or DEFAULT_SIZE
    return height, width, max((channels for _, _, channels in shapes), default=1)


def choose_bits(items: Iterable[Example | Problem]) -> int:
    """The fewest of the usual depths that hold every 16-bit image, so that all have one scale."""

    def needed(example: Example) -> int:
        content = read_image(example)
        is_wide = isinstance(content, bytes) and is_deep(open_image(content))
        return bits_needed(deep_samples(bytes(content))) if is_wide else 8

    most = 8
    for bits in set_aside(map_examples(needed, items), []):
        if (most := max(most, bits)) == 16:
            break
    return most


def decode_all(
    items: Iterable[Example | Problem], shape: Shape, bits: int | None = None, fit: Fit = "stretch"
) -> Iterator[Decoded | Problem]:
    """`bits` is the depth of 16-bit files, or FULL_RANGE. Without it, one raises UnknownDepth."""
    items, kept = tee(items)  # so that another process need not send the example back
    results = map_examples(partial(_decode, shape=shape, bits=bits, fit=fit), items)
    for result, item in zip(results, kept, strict=True):
        yield result if isinstance(result, Problem) else Decoded(cast(Example, item), *result)


def map_examples[Result](
    function: Callable[[Example], Result], items: Iterable[Example | Problem]
) -> Iterator[Result | Problem]:
    """With every core, and in order. A failure is a Problem."""
    return map_in_order(partial(_attempt, function), items)


def _decode(example: Example, shape: Shape, bits: int | None, fit: Fit) -> tuple:
    """All of a `Decoded` but its example."""
    content, (height, width, channels) = read_image(example), shape
    bands = content.shape[2] if isinstance(content, np.ndarray) else None
    if isinstance(content, np.ndarray) and bands == channels:
        pixels = content
        if content.shape != shape:  # band by band, or Pillow would take the last for transparency
            planes = map(Image.fromarray, np.moveaxis(content, 2, 0))
            pixels = np.dstack([_fitted(x, (width, height), fit) for x in planes])
        return pixels.tobytes(), identify(example, content, None, content), measure(example)
    if channels not in (1, 3):
        raise ValueError(f"does not have the {channels} bands of the training images")
    if not bands and (image := decode_plain(bytes(content), max(height, width))):
        own_shape, remark = shape_of(image), None
        identity = identify(example, content, image.format, image)
    else:
        opened = open_image(content)
        own_shape = measure(example) if bands else shape_of(opened)
        remark = BANDS if bands in (2, 4) else FRAMES if has_more_frames(opened) else None
        # A JPEG can be decoded at a fraction of its size, and a HEIC has a thumbnail.
        opened.draft(None, (max(height, width),) * 2)
        image, identity = cleaned(example, content, opened, bits)
    if image.size != (width, height):
        image = _fitted(image, (width, height), fit)
    if image.mode != (mode := "L" if channels == 1 else "RGB"):
        image = image.convert(mode)
    return image.tobytes(), identity, own_shape, remark


def _fitted(image: Image.Image, size: tuple[int, int], fit: Fit) -> Image.Image:
    """A crop takes the largest part of that shape from the middle. Padding is black."""
    if fit == "crop":
        return ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    if fit == "stretch":
        return image.resize(size, Image.Resampling.BILINEAR)
    scale = min(size[0] / image.width, size[1] / image.height)
    width, height = (max(1, round(side * scale)) for side in image.size)  # ImageOps.pad allows 0
    padded = Image.new(image.mode, size)
    corner = (size[0] - width) // 2, (size[1] - height) // 2
    padded.paste(image.resize((width, height), Image.Resampling.BILINEAR), corner)
    return padded


def cleaned(
    example: Example, content: bytes | np.ndarray, opened: Image.Image, bits: int | None
) -> tuple[Image.Image, Identity]:
    """The image in 8 bits, and its identity, which does not depend on `bits`."""
    if (deep := is_deep(opened)) and bits is None:
        raise UnknownDepth
    image = clean(opened)
    identity = identify(example, content, opened.format, image)
    if not deep or bits is None:
        return image, identity
    samples = deep_samples(bytes(content))
    needed, exact = bits_needed(samples), digest_of(samples.tobytes())
    if bits == FULL_RANGE and needed <= 12 and samples.any():
        raise ValueError(
            f"uses only {needed} of its 16 bits, and the run has no scale for that; save it with 8"
        )
    if needed > (bits := bits or 16):
        raise ValueError(f"uses {needed} bits, where the training images use {bits}")
    return narrowed(opened, samples, bits), Identity(identity.digest, exact, exact)


def note_frames(count: int) -> None:
    if count:
        terminal.say(f"Using only the first frame of {count:,} file{'s' * (count > 1)} with more.")


def _attempt[Result](
    function: Callable[[Example], Result], item: Example | Problem
) -> Result | Problem:
    if isinstance(item, Problem):
        return item
    try:
        return function(item)
    except FileNotFoundError:
        reason = "no such file"
    except UnidentifiedImageError:
        reason = f"is not a readable image ({', '.join(FORMATS)})"
    except Image.DecompressionBombError:
        reason = f"is over the limit of {MAX_PIXELS:,} pixels"
    except PermissionError:
        reason = DENIED
    except (MemoryError, UnknownDepth):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        refuse_if_drive_failed(error, item.id)
        reason = str(error) or type(error).__name__
    kind = (
        None
        if isinstance(item.image, np.ndarray)
        else unread.describe(item.image, among_images=True)
    )
    return Problem(item.id, kind or reason, item.split)
