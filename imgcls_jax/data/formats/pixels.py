"""Arrays of numbers as 8-bit pixels."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

ROUNDING = 1e-3
MOST_BANDS = 4
SMOOTHER = 0.75  # how rough the right order of channels is at most, beside the wrong one
RAW_SHAPE_ADVICE = "--raw-shape H W C, or --raw-shape C H W if one channel follows another"


def full_scale(arrays: list[np.ndarray]) -> int:
    """The value of white in these arrays: 1 or 255."""
    if all(array.dtype == np.uint8 for array in arrays):
        return 255
    arrays = [array for array in arrays if array.size]
    if any(array.dtype.kind not in "biuf" for array in arrays):
        raise ValueError("pixels must be numbers")
    low = np.min([array.min() for array in arrays] or [0])
    high = np.max([array.max() for array in arrays] or [0])
    if low >= -ROUNDING and high <= 1 + ROUNDING and any(a.dtype.kind in "bf" for a in arrays):
        return 1
    # Small fractions above 1 are standardised or overshot values, not a very dark picture.
    doubtful = high < 32 and any(a.dtype.kind == "f" and (a % 1).any() for a in arrays)
    if low >= -ROUNDING and high <= 255 + ROUNDING and not doubtful:
        peaks = [array.max() for array in arrays if array.dtype.kind == "f" and (array % 1).any()]
        if min(peaks, default=255) <= 1 + ROUNDING:
            raise ValueError("some arrays run from 0 to 1 and others to 255; scale them alike")
        return 255
    raise ValueError(f"pixel values run from {low:g} to {high:g}; scale them to 0-1 or 0-255")


def to_uint8(pixels: np.ndarray, white: int) -> np.ndarray:
    if pixels.dtype == np.uint8 and white == 255:
        return pixels
    return np.rint(pixels.astype(np.float32) * (255 / white)).clip(0, 255).astype(np.uint8)


def unflatten(flat: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """(..., height, width, channels), from flat pixels in the order of `shape`."""
    images = flat.reshape(*flat.shape[:-1], *shape)
    return np.moveaxis(images, -3, -1) if has_channels_first(shape) else images


def possible_shapes(size: int, given: tuple[int, ...] | None) -> list[tuple[int, ...]]:
    """Of `size` flat values: the shape that is given, or else the square ones."""
    grey, colour = math.isqrt(size), math.isqrt(size // 3)
    shapes = [given] if given else [(grey, grey, 1), (colour, colour, 3), (3, colour, colour)]
    return [shape for shape in shapes if math.prod(shape) == size > 0]


def likely_shape(flat: np.ndarray, given: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """Of rows of pixels. Colours may be together or in planes, and the wrong order looks rough."""
    shapes = possible_shapes(flat.shape[1], given)
    roughness = [_roughness(unflatten(flat[:64], shape)) for shape in shapes]
    clear = [x for x, own in zip(shapes, roughness, strict=True) if own < SMOOTHER * max(roughness)]
    return shapes[0] if len(shapes) == 1 else next(iter(clear), None)


def _roughness(images: np.ndarray) -> float:
    return sum(np.abs(np.diff(images.astype(float), axis=axis)).mean() for axis in (1, 2))


def has_channels_first(shape: tuple[int, ...]) -> bool:
    return shape[0] <= MOST_BANDS < shape[2]


def doubt_of_order(items: Iterable[Any], shape: tuple[int, ...] | None) -> str | None:
    """Neighbouring pixels are alike, unless `shape` has the channels at the wrong end."""
    found = (getattr(item, "image", None) for item in islice(items, 64 if shape else 0))
    arrays = [x for x in found if isinstance(x, np.ndarray) and x.size == math.prod(shape or ())]
    if not shape or not arrays or min(arrays[0].shape[:2]) <= MOST_BANDS:
        return None
    images, is_first = np.stack(arrays), has_channels_first(shape)
    flat = (np.moveaxis(images, -1, 1) if is_first else images).reshape(len(images), -1)
    other = tuple(np.roll(shape, -1 if is_first else 1).tolist())

    if _roughness(unflatten(flat, other)) >= SMOOTHER * _roughness(images):
        return None
    given, better = (" ".join(map(str, x)) for x in (shape, other))
    return f"The pixels are scrambled by --raw-shape {given}. Give --raw-shape {better}."
