"""Many images to pixels of one shape. One that fails becomes a Problem."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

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
)
from imgcls_jax.data.source import DENIED, Example, Problem, refuse_if_drive_failed, set_aside
from imgcls_jax.options import Fit
from imgcls_jax.runtime import terminal
from imgcls_jax.runtime.files import digest_of

LARGEST_KEPT_SIDE = 256
DEFAULT_SIZE = 64
SECONDS_WORTH_A_THREAD = 0.0005  # for one image
PROOF_SECONDS = 0.05  # spent beyond that, before threads start
FULL_RANGE = 0  # as `bits`: all 16 of them, and an image that would then be nearly black is bad
FRAMES = "has more frames"
BANDS = "has more bands than the model takes"

Shape = tuple[int, int, int]
Size = int | tuple[int, int] | Shape | None  # a side, both, or the channels too. None: to be chosen


class Decoded(NamedTuple):
    example: Example
    pixels: np.ndarray
    identity: Identity
    remark: str | None = None  # FRAMES or BANDS


def choose_shape(items: Iterable[Example | Problem], size: int | None) -> Shape:
    """Grey if every image is. Without `size`, the images' own if they share a modest one."""
    sizes, channels = set(), 1
    for item in items:
        header = _attempt(measure, item)
        if isinstance(header, Problem):
            continue
        height, width, bands = header
        sizes.add((height, width))
        channels = max(channels, bands)
        if len(sizes) > 1 or max(height, width) > LARGEST_KEPT_SIDE:
            size = size or DEFAULT_SIZE
        if size and channels >= 3:
            break
    height, width = (size, size) if size else next(iter(sizes), (1, 1))
    return height, width, channels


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
    return map_examples(partial(_decode, shape=shape, bits=bits, fit=fit), items)


def map_examples[Result](
    function: Callable[[Example], Result], items: Iterable[Example | Problem]
) -> Iterator[Result | Problem]:
    """In order, and only a little ahead of the consumer. A failure is a Problem.

    A tiny image is mostly Python's work, for which threads only compete. So they start once the
    images have proved slow.
    """
    items, excess = iter(items), 0.0
    for item in items:
        started = time.perf_counter()
        result = _attempt(function, item)
        seconds = min(time.perf_counter() - started, PROOF_SECONDS / 3)  # one pause proves nothing
        excess = max(0, excess + seconds - SECONDS_WORTH_A_THREAD)
        yield result
        if excess > PROOF_SECONDS:
            yield from _on_every_core(function, items)
            return


def _on_every_core[Result](
    function: Callable[[Example], Result], items: Iterable[Example | Problem]
) -> Iterator[Result | Problem]:
    def work(chunk: list[Example | Problem]) -> list[Result | Problem]:
        return [_attempt(function, item) for item in chunk]

    workers = min(os.cpu_count() or 1, 16)
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future] = deque()
        for chunk in _chunks(items):
            pending.append(pool.submit(work, chunk))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _decode(example: Example, shape: Shape, bits: int | None, fit: Fit) -> Decoded:
    content, (height, width, channels) = read_image(example), shape
    bands = content.shape[2] if isinstance(content, np.ndarray) else None
    if isinstance(content, np.ndarray) and bands == channels:
        pixels = content
        if content.shape != shape:  # band by band, or Pillow would take the last for transparency
            planes = map(Image.fromarray, np.moveaxis(content, 2, 0))
            pixels = np.dstack([_fitted(x, (width, height), fit) for x in planes])
        return Decoded(example, pixels, identify(example, content, None, content))
    if channels not in (1, 3):
        raise ValueError(f"does not have the {channels} bands of the training images")
    opened = open_image(content)
    remark = BANDS if bands in (2, 4) else FRAMES if has_more_frames(opened) else None
    # A JPEG can be decoded at a fraction of its size, and a HEIC has a thumbnail.
    opened.draft(None, (max(height, width),) * 2)
    image, identity = cleaned(example, content, opened, bits)
    if image.size != (width, height):
        image = _fitted(image, (width, height), fit)
    if image.mode != (mode := "L" if channels == 1 else "RGB"):
        image = image.convert(mode)
    return Decoded(example, np.asarray(image).reshape(shape), identity, remark)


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


def _chunks(items: Iterable[Example | Problem]) -> Iterator[list[Example | Problem]]:
    """Enough work to be worth a hand-over to a thread, in little memory."""
    chunk, weight = [], 0
    for item in items:
        chunk.append(item)
        content = item.image if isinstance(item, Example) else b""
        if isinstance(content, Path):
            weight += 2**14
        else:
            weight += 2**10 + (len(content) if isinstance(content, bytes) else content.size)
        if weight >= 2**18:
            yield chunk
            chunk, weight = [], 0
    yield chunk
