"""A convolution's window as shifted copies of the maps, and the transpose of that."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from imgcls_jax.layers.mode import materialise

Maps = Float[Array, "batch height width channels"]
Kernel = Float[Array, "rows columns inputs outputs"]
Pads = tuple[int, int]


class Window(NamedTuple):
    rows: int = 1
    columns: int = 1
    row_pads: Pads = (0, 0)
    column_pads: Pads = (0, 0)
    strides: tuple[int, ...] = (1, 1)

    def offsets(self) -> list[tuple[int, int]]:
        return [(i, j) for i in range(self.rows) for j in range(self.columns)]

    def reverse(self) -> "Window":
        """The window that takes this one's outputs back to its inputs, if it has no strides."""
        (top, bottom), (left, right) = self.row_pads, self.column_pads
        rows, columns = self.rows - 1, self.columns - 1
        return self._replace(
            row_pads=(rows - top, rows - bottom), column_pads=(columns - left, columns - right)
        )


def im2col(maps: Maps, window: Window) -> Maps:
    return jnp.concatenate(shifts(maps, window), axis=-1)


def col2im(maps: Maps, window: Window) -> Maps:
    return unshift(jnp.split(maps, window.rows * window.columns, axis=-1), window)


def unshift(parts: Sequence[Maps], window: Window) -> Maps:
    """The transpose of `shifts`: each part is moved back, and all are added."""
    rows, columns, (top, bottom), (left, right), strides = window
    placed = [
        pad(part, (i - top, rows - 1 - i - bottom), (j - left, columns - 1 - j - right), strides)
        for part, (i, j) in zip(parts, window.offsets(), strict=True)
    ]
    return materialise(sum(placed[1:], placed[0]))


def shifts(maps: Maps, window: Window) -> list[Maps]:
    padded = pad(materialise(maps), window.row_pads, window.column_pads)
    batch, height, width, channels = padded.shape
    height, width = height - window.rows + 1, width - window.columns + 1
    steps = (1, *window.strides, 1)
    return [
        lax.slice(padded, (0, i, j, 0), (batch, i + height, j + width, channels), steps)
        for i, j in window.offsets()
    ]


def pad(maps: Maps, row_pads: Pads, column_pads: Pads, strides: Sequence[int] = (1, 1)) -> Maps:
    """Negative pads crop, and strides put zeros between the pixels."""
    config = [(0, 0, 0), (*row_pads, strides[0] - 1), (*column_pads, strides[1] - 1), (0, 0, 0)]
    return lax.pad(maps, jnp.zeros((), maps.dtype), config)


def fit(size: int, window: int, pads: Pads, stride: int) -> Pads:
    """Crop the pixels beyond the last window, so that `col2im` gets back to the same size."""
    return pads[0], pads[1] - (size + sum(pads) - window) % stride
