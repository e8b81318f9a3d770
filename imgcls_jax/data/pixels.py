"""Arrays of numbers as 8-bit pixels."""

import numpy as np

ROUNDING = 1e-3


def full_scale(arrays: list[np.ndarray]) -> int:
    """The value of white in these arrays: 1 or 255."""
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
