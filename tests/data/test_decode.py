"""Images as people have them give the pixels of a clean file."""

import errno
import struct
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from helpers import encode, noise, python, write
from PIL import Image

from imgcls_jax import UserError
from imgcls_jax.data import decode, parallel
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.data.source import Example, Problem

RGB = noise(6, 10, 3)
GREY = noise(6, 10)


def decoded(content, shape=(6, 10, 3)):
    (item,) = decode.decode_all([Example("x", content)], shape, bits=16)
    return (
        item if isinstance(item, Problem) else np.frombuffer(item.pixels, np.uint8).reshape(shape)
    )


def as_rgb(grey):
    return np.repeat(grey[..., None], 3, -1)


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def palette_image():
    image = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(6, 10))
    image.putpalette(RGB.tobytes())
    return image


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (encode(RGB), RGB),
        (encode(RGB, "WEBP", lossless=True), RGB),
        (encode(RGB, "BMP"), RGB),
        (encode(palette_image()), RGB),
        (encode(palette_image(), "GIF"), RGB),
        (encode(np.dstack([RGB, np.full_like(GREY, 255)])), RGB),
        (encode(np.dstack([RGB, np.zeros_like(GREY)])), np.full_like(RGB, 255)),
        (encode(Image.fromarray(RGB).convert("CMYK"), "TIFF"), RGB),
        (encode(GREY), as_rgb(GREY)),
        (encode(GREY.astype(np.uint16) * 257), as_rgb(GREY)),
        (encode(GREY.astype(np.uint16) * 257, "TIFF"), as_rgb(GREY)),
        (encode(GREY.astype(np.uint16) * 257, "PPM"), as_rgb(GREY)),
        (encode(np.dstack([GREY, np.full_like(GREY, 255)])), as_rgb(GREY)),
        (encode(GREY > 127), as_rgb((GREY > 127) * 255)),
    ],
    ids=range(14),
)
def test_every_way_of_storing_gives_the_same_pixels(content, expected):
    np.testing.assert_array_equal(decoded(content), expected)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, RGB[:, ::-1]), (3, RGB[::-1, ::-1]), (6, np.rot90(RGB)), (8, np.rot90(RGB, -1))],
)
def test_exif_rotation(format, orientation, stored):
    content = encode(stored, format, exif=oriented(orientation), lossless=True)
    assert decode.first_shapes([Example("x", content)]) == [(6, 10, 3)]
    np.testing.assert_array_equal(decoded(content), RGB)


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("JPEG", "RGB", {}),
        ("JPEG", "CMYK", {}),
        ("MPO", "RGB", {"save_all": True, "append_images": [Image.new("L", (8, 8))]}),
        ("HEIF", "RGB", {"thumbnails": [120]}),
    ],
)
def test_a_large_sideways_photograph_is_the_same_picture_at_any_size(format, mode, options):
    pillow_heif.register_heif_opener()  # to write one
    large = Image.fromarray(noise(2, 3, 3)).resize((600, 400), Image.Resampling.BILINEAR)
    stored = large.rotate(90, expand=True).convert(mode)
    example = Example(
        "x", encode(stored, format, quality=98, exif=oriented(6).tobytes(), **options)
    )
    (small,), (whole,) = (decode.decode_all([example], (x, x, 3)) for x in (32, 600))
    expected = np.asarray(large.resize((32, 32), Image.Resampling.BILINEAR))
    assert (
        np.abs(
            np.frombuffer(small.pixels, np.uint8).reshape(expected.shape).astype(int) - expected
        ).max()
        <= 6
    )
    assert (
        small.identity[:2] == whole.identity[:2]
    )  # or the test split would depend on --image-size


def test_malformed_exif_costs_no_image_and_no_rotation():
    tags = struct.pack("<HHHI4sHHI4sI", 2, 274, 3, 1, b"\6", 282, 2, 3, b"72", 0)  # "72" is text
    sideways = encode(np.rot90(RGB), exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    for content in (sideways, encode(RGB, exif=b"Exif\0\0garbage garbage")):
        assert decode.first_shapes([Example("x", content)]) == [(6, 10, 3)]
        np.testing.assert_array_equal(decoded(content), RGB)


@pytest.mark.parametrize(
    ("bits", "black_is_0", "row"), [(12, 1, b"\xff\xf0\0"), (16, 0, b"\0\0\xff\xff")]
)
def test_a_scanners_tiff_of_a_white_and_a_black_pixel(bits, black_is_0, row):
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: black_is_0, 273: 8, 278: 1, 279: len(row)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    content = struct.pack("<4sI4sH", b"II*", 12, row, len(tags)) + entries + bytes(4)
    assert decoded(content, (1, 2, 1)).ravel().tolist() == [255, 0]


def png_that_claims(width, height):
    content = bytearray(encode(GREY))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (encode(noise(64, 64, 3), "JPEG")[:1500], "truncated"),
        (encode(noise(64, 64, 3))[:1500], "truncated"),
        (b"", "not a readable image"),
        (b"<html>404</html>", "is a web page"),
        (png_that_claims(13_000, 13_000), "limit of 150,000,000 pixels"),
        (png_that_claims(10**6, 10**6), "limit of 150,000,000 pixels"),
        (encode(GREY.astype(np.float32), "TIFF"), "32-bit"),
    ],
    ids=range(7),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_images_are_named(content, reason):
    assert reason in decoded(content).reason


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "film.jpg").open("wb") as file:
        file.truncate(2**30)
    assert "256 MiB" in decoded(tmp_path / "film.jpg").reason


@pytest.mark.parametrize(
    ("shapes", "size", "expected"),
    [
        ([(6, 10), (6, 10)], None, (6, 10, 1)),
        ([(6, 10), (6, 10, 3)], None, (6, 10, 3)),
        ([(6, 10), (7, 10), (6, 10, 3)], None, (64, 64, 3)),
        ([(300, 10)], None, (64, 64, 1)),
        ([(6, 10), (6, 10)], 5, (5, 5, 1)),
    ],
)
def test_the_shape_comes_from_the_images(shapes, size, expected):
    examples = [Example("x", encode(noise(*shape))) for shape in shapes]
    assert decode.choose_shape(decode.first_shapes(examples), size) == expected


def test_a_drive_that_fails_for_a_moment_costs_no_image(tmp_path, monkeypatch):
    write(tmp_path / "a/1.png", encode(RGB))
    write(tmp_path / "a/2.png", encode(RGB[::-1]))
    read_bytes = Path.read_bytes

    def failing(path):
        if path.name == "2.png":
            raise OSError(errno.EIO, "Input/output error")
        return read_bytes(path)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"2\.png: Input/output"):
        patch.setattr(Path, "read_bytes", failing)
        load_dataset(tmp_path)
    assert len(load_dataset(tmp_path)) == 2


@pytest.mark.parametrize("help", ["SECONDS_WORTH_A_THREAD", "SECONDS_BEFORE_PROCESSES", None])
def test_images_and_problems_come_out_once_and_in_order(help, monkeypatch):
    for name in ("SECONDS_WORTH_A_THREAD", "SECONDS_BEFORE_PROCESSES"):
        monkeypatch.setattr(parallel, name, -1 if name == help else 1e9)
    examples = [Example(str(i), encode(GREY) if i % 7 else b"") for i in range(2000)]
    results = list(decode.decode_all(examples, (6, 10, 1)))
    assert [getattr(x, "example", x).id for x in results] == [x.id for x in examples]
    assert [isinstance(x, Problem) for x in results] == [not x.image for x in examples]


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *(("PNG", x) for x in ({}, {"dpi": (72, 72)}, {"transparency": (0, 0, 0)})),
        *(("JPEG", x) for x in ({}, {"subsampling": 0}, {"progressive": True}, {"keep_rgb": True})),
    ],
)
def test_the_short_way_changes_nothing_even_for_damaged_files(format, options, monkeypatch):
    random, examples = np.random.default_rng(0), []
    for pixels in (noise(6, 10, 3) // 128 * 255, *[noise(5, 7)] * (not options)):
        content = encode(pixels, format, **options)
        cut = [content[:end] for end in random.integers(0, len(content) - 30, 30)]
        examples += [Example("x", x) for x in (content, content + b"trailer", *cut)]
    short = list(decode.decode_all(examples, (6, 10, 3)))
    monkeypatch.setattr(decode, "decode_plain", lambda *_: None)
    assert short == list(decode.decode_all(examples, (6, 10, 3)))


def test_decoding_processes_end_with_a_parent_that_is_killed():
    script = """
import itertools, os
from imgcls_jax.data import parallel
from imgcls_jax.data.source import Example
parallel.SECONDS_BEFORE_PROCESSES, os.process_cpu_count = -1, lambda: 2
for pid in parallel.map_in_order(lambda _: os.getpid(), itertools.repeat(Example("x", b""))):
    if pid != os.getpid():
        os.kill(os.getpid(), 9)
"""
    # This waits for the output to be closed, which the workers hold too.
    assert python("-c", script, timeout=60).returncode == -9
