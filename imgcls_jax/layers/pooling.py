"""Max pooling whose gradient is one pass over memory.

XLA's own is a select-and-scatter: slow on a CPU, and on a GPU a scatter by four arrays of indices.
"""

import math
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int8

from imgcls_jax.layers.mode import is_tuned, materialise
from imgcls_jax.layers.windows import Maps, Pads, Window, fit, shifts, unshift

LARGEST_WINDOW = 16  # each position is unrolled


def max_pool(
    inputs: Array,
    window_shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
    padding: Any = "VALID",
) -> Array:
    """`flax.linen.max_pool`, with a faster gradient.

    Args:
        inputs: Feature maps of shape (n, height, width, channels).
        window_shape: The height and width of a window.
        strides: The step between windows. As in linen, it is 1 unless given.
        padding: "VALID", "SAME", or a pair of amounts for each axis.

    Returns:
        The largest value in each window.
    """
    usual = (
        inputs.ndim == 4 and len(window_shape) == 2 and jnp.issubdtype(inputs.dtype, jnp.floating)
    )
    if is_tuned() and usual and math.prod(window_shape) <= LARGEST_WINDOW:
        sides, strides = inputs.shape[1:3], tuple(strides or (1, 1))
        if isinstance(padding, str):
            padding = jax.lax.padtype_to_pads(sides, window_shape, strides, padding)
        pads = list(map(fit, sides, window_shape, padding, strides))
        if all(
            side + sum(x) >= size for side, x, size in zip(sides, pads, window_shape, strict=True)
        ):
            rows, columns = window_shape
            return _pool(_pad_or_crop(inputs, *pads), Window(rows, columns, strides=strides))
    return nn.max_pool(inputs, window_shape, strides, padding)


def _pad_or_crop(maps: Maps, row_pads: Pads, column_pads: Pads) -> Maps:
    if max(*row_pads, *column_pads) <= 0 and row_pads[0] == column_pads[0] == 0:
        return maps[:, : maps.shape[1] + row_pads[1], : maps.shape[2] + column_pads[1]]
    config = [(0, 0, 0), (*row_pads, 0), (*column_pads, 0), (0, 0, 0)]
    return jax.lax.pad(maps, jnp.array(-jnp.inf, maps.dtype), config)


def _is_tiling(window: Window) -> bool:
    """Such windows neither overlap nor leave gaps, so a reshape finds them."""
    return window.strides == (window.rows, window.columns)


def _positions(maps: Maps, window: Window) -> list[Maps]:
    if not _is_tiling(window):
        return shifts(maps, window)
    (batch, height, width, channels), (rows, columns) = maps.shape, window.strides
    tiles = maps.reshape(batch, height // rows, rows, width // columns, columns, channels)
    return [tiles[:, :, row, :, column] for row, column in window.offsets()]


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _pool(maps: Maps, window: Window) -> Maps:
    return _pool_forward(maps, window)[0]


def _pool_forward(maps: Maps, window: Window) -> tuple[Maps, Int8[Array, "..."]]:
    largest, *others = _positions(maps, window)
    winner = jnp.zeros(largest.shape, jnp.int8)
    for position, values in enumerate(others, start=1):
        winner = jnp.where(values > largest, jnp.int8(position), winner)  # a tie goes to the first
        largest = jnp.maximum(largest, values)
    return largest, winner


def _pool_backward(window: Window, winner: Int8[Array, "..."], gradient: Maps) -> tuple[Maps]:
    (batch, height, width, channels), rows, columns = gradient.shape, window.rows, window.columns
    if not _is_tiling(window):
        parts = [jnp.where(winner == position, gradient, 0) for position in range(rows * columns)]
        return (unshift(parts, window),)
    position = jnp.arange(rows * columns, dtype=jnp.int8).reshape(1, 1, rows, 1, columns, 1)
    tiles = jnp.where(winner[:, :, None, :, None] == position, gradient[:, :, None, :, None], 0)
    return (materialise(tiles).reshape(batch, height * rows, width * columns, channels),)


_pool.defvjp(_pool_forward, _pool_backward)
