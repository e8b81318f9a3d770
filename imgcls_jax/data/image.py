"""One image as people save it, made upright, 8-bit, and grey or RGB."""

import io
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps

from imgcls_jax.data.source import MAX_BYTES, Example
from imgcls_jax.files import digest_of

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF")
JPEG_FORMATS = ("JPEG", "MPO")  # MPO is a phone's JPEG, with a depth or gain map after it
MAX_PIXELS = 150_000_000
GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B")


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


def clean(image: Image.Image) -> Image.Image:
    """As a viewer shows it: upright, 8-bit, with white behind anything transparent."""
    image.load()
    with suppress(Exception):  # it turns the pixels, and only then trips on any malformed tag
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise ValueError("has signed or 32-bit pixels, of unknown range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        image = _to_8_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        )
    mode = "L" if image.mode in GREY_MODES else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def identify(
    example: Example, content: bytes | np.ndarray, format: str | None, cleaned: Image.Image
) -> str:
    """A digest of the pixels, however stored; or of the bytes, where decoders and drafts differ."""
    if isinstance(content, bytes) and format in (*JPEG_FORMATS, "HEIF"):
        return example.digest or digest_of(content)
    return example.digest or digest_of(cleaned.tobytes())


def is_upright(image: Image.Image) -> bool:
    return _orientation(image) == 1


def _orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # viewers ignore EXIF that they cannot parse
        return 1


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip at 255, and neither scales a 12-bit TIFF nor inverts a negative one."""
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, [16])[0]
    pixels = (np.asarray(image) >> (bits - 8)).astype(np.uint8)
    is_negative = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(255 - pixels if is_negative else pixels)


def measure(example: Example) -> tuple[int, int, bool]:
    """Height, width and whether it is grey, from its header alone."""
    if isinstance(example.image, np.ndarray):
        height, width, channels = example.image.shape
        return height, width, channels < 3
    with open_image(example.image) as image:
        # Asking a PNG without EXIF for it would decode the whole image.
        has_exif = image.format != "PNG" or "exif" in image.info
        sideways = has_exif and _orientation(image) in (5, 6, 7, 8)
        width, height = image.size[::-1] if sideways and image.format != "TIFF" else image.size
        return height, width, image.mode in GREY_MODES


@cache
def _set_up_pillow() -> None:
    pillow_heif.register_heif_opener()
    # Pillow warns from 89 million pixels on, which phones now pass. MAX_PIXELS is the limit.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def _checked(path: Path) -> Path:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"is over the limit of {MAX_BYTES >> 20} MiB")
    if not path.is_file():
        raise ValueError("is not a file")
    return path
