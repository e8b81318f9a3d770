"""From an image as people save it to upright, 8-bit, grey or RGB pixels of one shape."""

import hashlib
import io
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from imgcls_jax.data.source import MAX_BYTES, Example, Problem

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
MAX_PIXELS = 150_000_000
LARGEST_KEPT_SIDE = 256
DEFAULT_SIZE = 64
GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B")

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
        header = _attempt(_header, item)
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
    """In order, on every core, and only a little ahead of the consumer. A failure is a Problem."""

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


def read_image(example: Example) -> bytes | np.ndarray:
    if isinstance(example.image, Path):
        return _checked(example.image).read_bytes()
    return example.image


def open_image(content: Path | bytes | np.ndarray) -> Image.Image:
    """Read the header only."""
    if isinstance(content, np.ndarray):
        return Image.fromarray(content[..., 0] if content.shape[-1] == 1 else content)
    file = _checked(content) if isinstance(content, Path) else io.BytesIO(content)
    image = Image.open(file, formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def clean(image: Image.Image) -> Image.Image:
    """As a viewer shows it: upright, 8-bit, with white behind anything transparent."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise ValueError("has 32-bit pixels, whose range is unknown; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        )
    mode = "L" if image.mode in GREY_MODES else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def identify(example: Example, content: bytes | np.ndarray, cleaned: Image.Image) -> str:
    """A digest of the pixels, however stored. JPEG decoders differ, so for JPEG of the bytes."""
    if isinstance(content, bytes) and content.startswith(b"\xff\xd8"):
        return example.digest or _hash(content)
    return example.digest or _hash(cleaned.tobytes())


def is_upright(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation, 1) == 1


def _decode(example: Example, shape: Shape) -> Decoded:
    content = read_image(example)
    if isinstance(content, np.ndarray) and content.shape == shape:
        return Decoded(example, content, _hash(content.tobytes()))
    height, width, channels = shape
    image = open_image(content)
    image.draft(None, (max(height, width),) * 2)  # a JPEG can be decoded at a fraction of its size
    image = clean(image)
    digest = identify(example, content, image)
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(image.convert("L" if channels == 1 else "RGB"))
    return Decoded(example, pixels.reshape(shape), digest)


def _header(example: Example) -> tuple[int, int, bool]:
    if isinstance(example.image, np.ndarray):
        height, width, channels = example.image.shape
        return height, width, channels < 3
    with open_image(example.image) as image:
        # Asking a PNG without EXIF for it would decode the whole image.
        has_exif = image.format != "PNG" or "exif" in image.info
        sideways = has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        width, height = image.size[::-1] if sideways and image.format != "TIFF" else image.size
        return height, width, image.mode in GREY_MODES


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
        reason = str(error) or type(error).__name__
    return Problem(item.id, reason, item.split)


def _checked(path: Path) -> Path:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"is over the limit of {MAX_BYTES >> 20} MiB")
    if not path.is_file():
        raise ValueError("is not a file")
    return path


def _chunks(items: Iterable[Example | Problem]) -> Iterator[list[Example | Problem]]:
    """Enough work to be worth a hand-over to a thread, in little memory."""
    # Pillow warns from 89 million pixels on, which phones now pass. MAX_PIXELS is the limit.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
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


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
