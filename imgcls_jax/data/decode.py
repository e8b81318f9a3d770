"""Many images to pixels of one shape. One that fails becomes a Problem."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image, UnidentifiedImageError

from imgcls_jax.data.image import (
    FORMATS,
    MAX_PIXELS,
    clean,
    identify,
    measure,
    open_image,
    read_image,
)
from imgcls_jax.data.source import Example, Problem, refuse_if_drive_failed
from imgcls_jax.files import digest_of

LARGEST_KEPT_SIDE = 256
DEFAULT_SIZE = 64
SECONDS_WORTH_A_THREAD = 0.0005  # for one image
PROOF_SECONDS = 0.05  # spent beyond that, before threads start

Shape = tuple[int, int, int]
Result = TypeVar("Result")


class Decoded(NamedTuple):
    example: Example
    pixels: np.ndarray
    digest: str


def choose_shape(items: Iterable[Example | Problem], size: int | None) -> Shape:
    """Grey if every image is. Without `size`, the images' own if they share a modest one."""
    sizes, channels = set(), 1
    for item in items:
        header = _attempt(measure, item)
        if isinstance(header, Problem):
            continue
        height, width, is_grey = header
        sizes.add((height, width))
        channels = channels if is_grey else 3
        if len(sizes) > 1 or max(height, width) > LARGEST_KEPT_SIDE:
            size = size or DEFAULT_SIZE
        if size and channels == 3:
            break
    height, width = (size, size) if size else next(iter(sizes), (1, 1))
    return height, width, channels


def decode_all(items: Iterable[Example | Problem], shape: Shape) -> Iterator[Decoded | Problem]:
    return map_examples(partial(_decode, shape=shape), items)


def map_examples(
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


def _on_every_core(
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


def _decode(example: Example, shape: Shape) -> Decoded:
    content = read_image(example)
    if isinstance(content, np.ndarray) and content.shape == shape:
        return Decoded(example, content, digest_of(content.tobytes()))
    height, width, channels = shape
    opened = open_image(content)
    # A JPEG can be decoded at a fraction of its size, and a HEIC has a thumbnail.
    opened.draft(None, (max(height, width),) * 2)
    image = clean(opened)
    digest = identify(example, content, opened.format, image)
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    if image.mode != (mode := "L" if channels == 1 else "RGB"):
        image = image.convert(mode)
    return Decoded(example, np.asarray(image).reshape(shape), digest)


def _attempt(function: Callable[[Example], Result], item: Example | Problem) -> Result | Problem:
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
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        refuse_if_drive_failed(error, item.id)
        reason = str(error) or type(error).__name__
    return Problem(item.id, reason, item.split)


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
