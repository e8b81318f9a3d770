"""3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3).

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015). A tile of 6x6 pixels and
the kernel are each taken to 36 points, where convolving is multiplying, and their product comes
back as 4x4 pixels. The way back magnifies rounding errors, so this is for float32 only.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from imgcls_jax.layers.mode import materialise
from imgcls_jax.layers.slicing import by_slices, count_slices
from imgcls_jax.layers.windows import Kernel, Maps, Window, pad

TILE = 4
POINTS = (0, 1, -1, 2, -0.5)  # and infinity. These round less than the usual 2 and -2.

Points = Float[Array, "36 tiles channels"]
KernelPoints = Float[Array, "36 inputs outputs"]


def suitability(maps: Maps, kernel: Kernel, window: Window) -> float:
    """Up to half the channels, since the transforms grow with them and the saving as a square."""
    if (window.rows, window.columns, *window.strides) != (3, 3, 1, 1):
        return 0
    sides, (inputs, outputs) = _output_sides(maps, window), kernel.shape[2:]
    tiles = math.prod(_count_tiles(sides))
    if len(maps) // _count_slices(maps, kernel) * tiles < 16:
        return 0
    return math.prod(sides) / (tiles * TILE**2) * inputs * outputs / (inputs + outputs)


def convolve(maps: Maps, kernel: Kernel, window: Window) -> Maps:
    both_sides = jnp.asarray(np.kron(_powers(3), _powers(3)), jnp.float32)
    points = materialise(both_sides @ materialise(kernel.reshape(9, -1)))
    one_slice = partial(_convolve, window, points.reshape(36, *kernel.shape[2:]))
    return by_slices(one_slice, _count_slices(maps, kernel), maps)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _convolve(window: Window, kernel: KernelPoints, maps: Maps) -> Maps:
    sides = _output_sides(maps, window)
    points = _to_points(_tile_matrix(), maps, sides, window)
    return _to_pixels(_powers(TILE), jnp.einsum("pti,pio->pto", points, kernel), sides)


def _forward(window: Window, kernel: KernelPoints, maps: Maps) -> tuple[Maps, tuple]:
    maps = materialise(maps)
    return _convolve(window, kernel, maps), (kernel, maps)


def _backward(window: Window, saved: tuple, gradient: Maps) -> tuple[KernelPoints, Maps]:
    """The gradient is convolved with the mirrored kernel, and its points serve both results.

    Mirroring the tiles comes to the same, and lets the kernel keep its points.
    """
    # Without the barrier, XLA makes every layer's points early, and holds them all at once.
    (kernel, maps), gradient = lax.optimization_barrier((saved, gradient))
    sides, mirrored = maps.shape[1:3], _powers(TILE)[:, ::-1]
    points = _to_points(_tile_matrix()[:, ::-1], gradient, sides, window.reverse())
    dkernel = jnp.einsum("pti,pto->pio", _to_points(mirrored, maps, sides, Window()), points)
    return dkernel, _to_pixels(mirrored, jnp.einsum("pto,pio->pti", points, kernel), sides)


_convolve.defvjp(_forward, _backward)


def _to_points(matrix: np.ndarray, maps: Maps, sides: Sequence[int], window: Window) -> Points:
    """Apply `matrix` across and down each tile. There are enough tiles to cover `sides`."""
    (batch, height, width, channels), size = maps.shape, matrix.shape[1]
    (down, across), top, left = _count_tiles(sides), window.row_pads[0], window.column_pads[0]
    bottom, right = TILE * (down - 1) + size - top, TILE * (across - 1) + size - left
    maps = materialise(pad(materialise(maps), (top, bottom - height), (left, right - width)))
    columns = [lax.slice_in_dim(maps, j, j + TILE * (across - 1) + 1, TILE, 2) for j in range(size)]
    maps = _combine(matrix, columns, axis=2).reshape(batch, -1, 6, across * channels)
    rows = [lax.slice_in_dim(maps, i, i + TILE * (down - 1) + 1, TILE, 1) for i in range(size)]
    return _combine(matrix, [jnp.moveaxis(x, 2, 0) for x in rows], axis=0).reshape(36, -1, channels)


def _to_pixels(matrix: np.ndarray, points: Points, sides: Sequence[int]) -> Maps:
    """Apply the transpose of `matrix` across and down each tile, and join the tiles."""
    (down, across), channels = _count_tiles(sides), points.shape[-1]
    points = materialise(points).reshape(6, 6, -1, channels)
    rows = _combine(matrix.T, jnp.unstack(points, axis=1), axis=2)
    maps = _combine(matrix.T, jnp.unstack(rows.reshape(6, -1, across * TILE * channels)), axis=1)
    return maps.reshape(-1, down * TILE, across * TILE, channels)[:, : sides[0], : sides[1]]


def _combine(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """A weighted sum of `parts` for each row of `matrix`, along a new `axis`.

    XLA makes one loop of this, which reads the parts where they lie. A product would copy them.
    """
    shape = (-1,) + (1,) * (parts[0].ndim - axis)
    first, *others = (
        jnp.expand_dims(part, axis) * materialise(jnp.asarray(weights, jnp.float32)).reshape(shape)
        for part, weights in zip(parts, matrix.T, strict=True)
    )
    return materialise(sum(others, first))


def _output_sides(maps: Maps, window: Window) -> tuple[int, int]:
    return maps.shape[1] + sum(window.row_pads) - 2, maps.shape[2] + sum(window.column_pads) - 2


def _count_tiles(sides: Sequence[int]) -> list[int]:
    return [math.ceil(side / TILE) for side in sides]


def _count_slices(maps: Maps, kernel: Kernel) -> int:
    return count_slices(maps, elements_per_pixel=3 * sum(kernel.shape[2:]))


def _powers(terms: int) -> Float[np.ndarray, "6 terms"]:
    """Takes a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _tile_matrix() -> Float[np.ndarray, "6 6"]:
    """Takes six pixels to the points. It is the transpose of interpolation."""
    return np.linalg.inv(_powers(6)).T
