"""3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3).

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015). A tile of 6x6 pixels and
the kernel are each taken to 36 points, where convolving is multiplying, and their product comes
back as 4x4 pixels. The way back magnifies rounding errors, so this is for float32 only.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from imgcls_jax.layers.mode import materialise
from imgcls_jax.layers.slicing import by_slices, count_slices
from imgcls_jax.layers.windows import Kernel, Maps, Window

TILE = 4
POINTS = (0, 1, -1, 2, -0.5)  # and infinity. These round less than the usual 2 and -2.

Tiles = Float[Array, "6 6 batch down across channels"]


def suitability(maps: Maps, kernel: Kernel, window: Window) -> float:
    """Up to half the channels, since the transforms grow with them and the saving as a square."""
    if (window.rows, window.columns, *window.strides) != (3, 3, 1, 1):
        return 0
    sides, (inputs, outputs) = _output_sides(maps.shape, window), kernel.shape[2:]
    tiles = math.prod(_count_tiles(maps.shape, window))
    if len(maps) // _count_slices(maps, kernel) * tiles < 16:
        return 0
    return math.prod(sides) / (tiles * TILE**2) * inputs * outputs / (inputs + outputs)


def convolve(maps: Maps, kernel: Kernel, window: Window) -> Maps:
    slices = _count_slices(maps, kernel)
    points = _transform(_powers(3), kernel).reshape(36, *kernel.shape[2:])
    one_slice = partial(_convolve, points, window)
    # A slice's tiles are made again for the gradient, which is as quick as storing them.
    return by_slices(jax.checkpoint(one_slice) if slices > 1 else one_slice, slices, maps)


def _convolve(kernel: Float[Array, "36 inputs outputs"], window: Window, maps: Maps) -> Maps:
    tiles = _tiles(maps, maps.shape, window)
    batch, down, across, inputs = tiles.shape[2:]
    points = _transform(np.linalg.inv(_powers(6)).T, tiles).reshape(36, -1, inputs)
    products = jnp.einsum("pti,pio->pto", points, kernel)
    blocks = _transform(_powers(TILE).T, products).reshape(TILE, TILE, batch, down, across, -1)
    blocks = materialise(blocks).transpose(2, 3, 0, 4, 1, 5)
    rows, columns = _output_sides(maps.shape, window)
    return blocks.reshape(batch, down * TILE, across * TILE, -1)[:, :rows, :columns]


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _tiles(maps: Maps, shape: tuple[int, ...], window: Window) -> Tiles:
    """A gather copies the maps once, where padding, transposing and joining copy them thrice."""
    (batch, height, width, _), (down, across) = shape, _count_tiles(shape, window)
    i, j, _, tile_row, tile_column = np.ogrid[:6, :6, :1, :down, :across]
    row = TILE * tile_row + i - window.row_pads[0]
    column = TILE * tile_column + j - window.column_pads[0]
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    image = jnp.arange(batch)[:, None, None]
    return materialise(_pick(maps, image * height * width + (row * width + column), inside))


def _add_tiles(shape: tuple[int, ...], window: Window, saved: None, tiles: Tiles) -> tuple[Maps]:
    """The transpose of `_tiles`, without a scatter. Each pixel lies in up to four tiles."""
    (batch, height, width, _), (down, across) = shape, _count_tiles(shape, window)
    row, column = np.ogrid[:height, :width]
    row, column = row + window.row_pads[0], column + window.column_pads[0]
    image, parts = jnp.arange(batch)[:, None, None], []
    for above, left in np.ndindex(2, 2):
        tile_row, tile_column = row // TILE - above, column // TILE - left
        i, j = row - TILE * tile_row, column - TILE * tile_column
        inside = (i < 6) & (tile_row >= 0) & (tile_row < down)
        inside = inside & (j < 6) & (tile_column >= 0) & (tile_column < across)
        place = ((6 * i + j) * batch * down + tile_row) * across + tile_column
        parts.append(_pick(tiles, image * down * across + place, inside))
    return (materialise(sum(parts[1:], parts[0])),)


_tiles.defvjp(lambda *arguments: (_tiles(*arguments), None), _add_tiles)


def _pick(array: Array, index: Int[Array, "*shape"], inside: Bool[np.ndarray, "..."]) -> Array:
    """The channels at each index, or zeros where it is not `inside`."""
    rows = materialise(array).reshape(-1, array.shape[-1])
    picked = rows.at[materialise(jnp.where(inside, index, 0))].get(mode="promise_in_bounds")
    return jnp.where(inside[..., None], picked, 0)


def _output_sides(shape: tuple[int, ...], window: Window) -> tuple[int, int]:
    return shape[1] + sum(window.row_pads) - 2, shape[2] + sum(window.column_pads) - 2


def _count_tiles(shape: tuple[int, ...], window: Window) -> list[int]:
    return [math.ceil(side / TILE) for side in _output_sides(shape, window)]


def _count_slices(maps: Maps, kernel: Kernel) -> int:
    return count_slices(maps, elements_per_pixel=3 * sum(kernel.shape[2:]))


def _powers(terms: int) -> Float[np.ndarray, "6 terms"]:
    """Takes a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _transform(matrix: np.ndarray, squares: Array) -> Array:
    """Apply `matrix` along both sides of the square that `squares` starts with."""
    both = jnp.asarray(np.kron(matrix, matrix), jnp.float32)
    return materialise(both @ materialise(squares.reshape(both.shape[1], -1)))
