"""One image as people save it, made upright, 8-bit, and grey or RGB."""

import io
import re
import stat
import sys
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
from jaxtyping import UInt16
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from imgcls_jax.data.source import MAX_BYTES, Example

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF")
JPEG_FORMATS = ("JPEG", "MPO")  # MPO is a phone's JPEG, with a depth or gain map after it
MAX_PIXELS = 150_000_000
GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B")
DEPTHS = (8, 10, 12, 14, 16)  # the bits that cameras and scanners use in a 16-bit file

_TAGS = frozenset({"exif", "xmp", "Raw profile type exif", "XML:com.adobe.xmp"})
_SIXTEEN_BITS = re.compile(r"\b(I;16[BLN]?|RGBA?;16[BLN])\b")  # among Pillow's raw modes


def read_image(example: Example) -> bytes | np.ndarray:
    if isinstance(example.image, Path):
        return _checked(example.image).read_bytes()
    return example.image


def open_image(content: Path | bytes | np.ndarray) -> Image.Image:
    """Read the header only."""
    if isinstance(content, np.ndarray):
        return Image.fromarray(content[..., 0] if content.shape[-1] == 1 else content)
    _set_up_pillow()
    file = _checked(content) if isinstance(content, Path) else io.BytesIO(content)
    image = Image.open(file, formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


class UnknownDepth(Exception):
    """An image has 16 bits a sample, and how many of them its data set uses is not yet known."""


def is_deep(image: Image.Image) -> bool:
    """Whether it has 16 bits a sample, with no word of how many are used. Ask before it loads."""
    tiles = getattr(image, "tile", []) if image.format in ("PNG", "TIFF") else []
    return bool(tiles and _SIXTEEN_BITS.search(str(tiles[0].args)))


def deep_samples(content: bytes) -> UInt16[np.ndarray, "h w *c"]:
    """Upright, and with any transparency as the last channel."""
    high = _upright(open_image(content))
    if high.mode.startswith("I"):
        return np.asarray(high, np.uint16)
    # Of colours, Pillow keeps only the high byte. Told the other byte order, it gives the low one.
    low, native = open_image(content), "B" if sys.byteorder == "little" else "L"

    def swapped(text: Any) -> Any:
        if isinstance(text, tuple):
            return tuple(map(swapped, text))
        other = {";16B": ";16L", ";16L": ";16B", ";16N": f";16{native}"}
        return (
            text[:-4] + other[text[-4:]] if isinstance(text, str) and text[-4:] in other else text
        )

    low.tile = [tile._replace(args=swapped(tile.args)) for tile in low.tile]  # type: ignore[attr-defined]
    return np.asarray(high, np.uint16) << 8 | np.asarray(_upright(low))


def bits_needed(samples: np.ndarray) -> int:
    brightest = int(np.atleast_3d(samples)[..., :3].max())
    return next(bits for bits in DEPTHS if brightest < 2**bits)


def narrowed(image: Image.Image, samples: np.ndarray, bits: int) -> Image.Image:
    """`clean` for a deep image, of whose 16 bits only the lowest `bits` are used."""
    shifts = bits - 8 if samples.ndim == 2 else [bits - 8] * 3 + [8] * (samples.shape[2] - 3)
    return clean(_to_8_bits(image, samples >> np.array(shifts, np.uint16)))


def clean(image: Image.Image) -> Image.Image:
    """As a viewer shows it: upright, 8-bit, with white behind anything transparent."""
    _upright(image)
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise ValueError("has signed or 32-bit pixels, of unknown range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip at 255, also for a 12-bit TIFF
        bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, [16])[0]
        image = _to_8_bits(image, np.asarray(image) >> (bits - 8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        )
    mode = "L" if image.mode in GREY_MODES else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    if not is_upright(image):
        with suppress(Exception):  # it turns the pixels, and only then trips on any malformed tag
            ImageOps.exif_transpose(image, in_place=True)
    return image


def has_more_frames(image: Image.Image) -> bool:
    """Such as an animation or a stack of slices. What follows a phone's JPEG is no frame."""
    return image.format not in JPEG_FORMATS and getattr(image, "is_animated", False)


def is_upright(image: Image.Image) -> bool:
    return _orientation(image) == 1


def _orientation(image: Image.Image) -> int:
    if image.format in ("JPEG", "PNG") and _TAGS.isdisjoint(image.info):
        return 1  # asking would cost a tenth of a tiny file's time
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # viewers ignore EXIF that they cannot parse
        return 1


def _to_8_bits(image: Image.Image, samples: np.ndarray) -> Image.Image:
    """Pillow inverts a negative TIFF only if it has 8 bits."""
    pixels, tags = samples.astype(np.uint8), getattr(image, "tag_v2", {})
    is_negative = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(255 - pixels if is_negative else pixels)


def measure(example: Example) -> tuple[int, int, int]:
    """Height, width and channels, from its header alone."""
    if isinstance(example.image, np.ndarray):
        height, width, channels = example.image.shape
        return height, width, channels
    with open_image(example.image) as image:
        return shape_of(image)


def shape_of(image: Image.Image) -> tuple[int, int, int]:
    """Once it is upright. Ask before it loads."""
    # Asking a PNG without EXIF for it would decode the whole image.
    has_exif = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
    sideways = has_exif and _orientation(image) in (5, 6, 7, 8)
    width, height = image.size[::-1] if sideways else image.size
    return height, width, 1 if image.mode in GREY_MODES else 3


@cache
def _set_up_pillow() -> None:
    pillow_heif.register_heif_opener()
    PngImagePlugin.MAX_TEXT_CHUNK = 2**25  # a printer's colour profile can pass the usual MiB
    # Pillow warns from 89 million pixels on, which phones now pass. MAX_PIXELS is the limit.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def _checked(path: Path) -> Path:
    if (status := path.stat()).st_size > MAX_BYTES:
        raise ValueError(f"is over the limit of {MAX_BYTES >> 20} MiB")
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("is not a file")
    return path
