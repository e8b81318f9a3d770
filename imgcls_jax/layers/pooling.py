"""Max pooling whose gradient is one pass over memory; XLA's select-and-scatter is slow on a CPU."""

from functools import partial
from itertools import product
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int8

from imgcls_jax.layers.mode import is_tuned, materialise
from imgcls_jax.layers.windows import Maps


def max_pool(
    inputs: Array,
    window_shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
    padding: Any = "VALID",
) -> Array:
    """`flax.linen.max_pool`. As there, the stride is 1 unless given."""
    tiles = inputs.ndim == 4 and len(window_shape) == 2 and padding == "VALID"
    if is_tuned() and tiles and tuple(strides or ()) == tuple(window_shape):
        rows, columns = window_shape
        if rows * columns <= 16:  # each position is unrolled
            _, height, width, _ = inputs.shape
            whole = inputs[:, : height - height % rows, : width - width % columns]
            return _pool(whole, rows, columns)
    return nn.max_pool(inputs, window_shape, strides, padding)


def _positions(maps: Maps, rows: int, columns: int) -> list[Maps]:
    batch, height, width, channels = maps.shape
    tiles = maps.reshape(batch, height // rows, rows, width // columns, columns, channels)
    return [tiles[:, :, row, :, column] for row, column in product(range(rows), range(columns))]


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _pool(maps: Maps, rows: int, columns: int) -> Maps:
    return _pool_forward(maps, rows, columns)[0]


def _pool_forward(maps: Maps, rows: int, columns: int) -> tuple[Maps, Int8[Array, "..."]]:
    largest, *others = _positions(maps, rows, columns)
    winner = jnp.zeros(largest.shape, jnp.int8)
    for position, values in enumerate(others, start=1):
        winner = jnp.where(values > largest, jnp.int8(position), winner)  # a tie goes to the first
        largest = jnp.maximum(largest, values)
    return largest, winner


def _pool_backward(
    rows: int, columns: int, winner: Int8[Array, "..."], gradient: Maps
) -> tuple[Maps]:
    batch, height, width, channels = gradient.shape
    position = jnp.arange(rows * columns, dtype=jnp.int8).reshape(1, 1, rows, 1, columns, 1)
    tiles = jnp.where(winner[:, :, None, :, None] == position, gradient[:, :, None, :, None], 0)
    return (materialise(tiles).reshape(batch, height * rows, width * columns, channels),)


_pool.defvjp(_pool_forward, _pool_backward)
