"""A short way for small files that hold nothing but 8-bit pixels.

For those, `Image.open` and `clean` take twice as long as the decoding. The pixels are the same.
"""

import struct
from contextlib import suppress

from PIL import Image

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_MODES = {b"\x08\0\0\0\0": "L", b"\x08\x02\0\0\0": "RGB"}  # 8 bits, and not interlaced
_IGNORED_CHUNKS = {b"IEND", b"gAMA", b"cHRM", b"sRGB", b"pHYs", b"bKGD", b"tIME"}
_JPEG_TABLES = {0xE0, 0xDB, 0xC4, 0xDD}  # JFIF, quantisation, Huffman and restarts
_JPEG_MODES = {1: "L", 3: "RGB"}


def decode_plain(content: bytes, largest_side: int) -> Image.Image | None:
    """None for any other file, and for a damaged one."""
    image = None
    with suppress(ValueError, LookupError, struct.error):
        if content.startswith(_PNG_START):
            image = _png(content, largest_side)
        elif content.startswith(b"\xff\xd8"):
            image = _jpeg(content, largest_side)
    return image


def _png(content: bytes, largest_side: int) -> Image.Image | None:
    size, mode = struct.unpack_from(">II", content, 16), _PNG_MODES[content[24:29]]
    at, packed = 33, []
    while at < len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        if kind == b"IDAT":
            packed.append(content[at + 8 : at + 8 + length])
        elif kind not in _IGNORED_CHUNKS:
            return None
        at += length + 12
    return _decoded("PNG", mode, size, largest_side, b"".join(packed), "zip", mode)


def _jpeg(content: bytes, largest_side: int) -> Image.Image | None:
    at = 2
    while content[at] == 0xFF and content[at + 1] in _JPEG_TABLES:
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    marker, length, bits, height, width, bands = struct.unpack_from(">HHBHHB", content, at)
    if (marker, bits) != (0xFFC0, 8) or content[at + length + 3] not in _JPEG_TABLES:
        return None
    mode = _JPEG_MODES[bands]
    return _decoded("JPEG", mode, (width, height), largest_side, content, "jpeg", mode, "")


def _decoded(
    format: str, mode: str, size: tuple[int, ...], largest_side: int, data: bytes, *decoder: str
) -> Image.Image | None:
    width, height = size
    if not 0 < min(size) <= max(size) <= largest_side:
        return None
    image = Image.frombytes(mode, (width, height), data, *decoder)
    image.format = format
    return image
