"""3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3).

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015). A tile of 6x6 pixels and
the kernel are each taken to 36 points, where convolving is multiplying, and their product comes
back as 4x4 pixels. The way back magnifies rounding errors, so this is for float32 only.
"""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from imgcls_jax.layers.mode import materialise

TILE = 4
POINTS = (0, 1, -1, 2, -0.5)  # and infinity. These round less than the usual 2 and -2.


def pays(batch: int, height: int, width: int, inputs: int, outputs: int) -> bool:
    """For an output of this size. The transforms grow with the channels, the saving as a square."""
    tiles = batch * math.ceil(height / TILE) * math.ceil(width / TILE)
    used = batch * height * width / (tiles * TILE**2)
    return tiles >= 16 and used * inputs * outputs >= 14 * (inputs + outputs)


def convolve(
    padded: Float[Array, "batch height width inputs"], kernel: Float[Array, "3 3 inputs outputs"]
) -> Float[Array, "batch height-2 width-2 outputs"]:
    (batch, height, width, inputs), outputs = padded.shape, kernel.shape[-1]
    down, across = math.ceil((height - 2) / TILE), math.ceil((width - 2) / TILE)
    spare = (0, (down + 1) * TILE - height), (0, (across + 1) * TILE - width)
    blocks = jnp.pad(padded, ((0, 0), *spare, (0, 0)))
    blocks = blocks.reshape(batch, down + 1, TILE, across + 1, TILE, inputs)
    blocks = materialise(blocks.transpose(2, 4, 0, 1, 3, 5))
    # A tile is a block, with two rows of the block below and two columns of the next.
    tiles = jnp.concatenate([blocks[:, :, :, :-1], blocks[:2, :, :, 1:]], axis=0)
    tiles = jnp.concatenate([tiles[:, :, :, :, :-1], tiles[:, :2, :, :, 1:]], axis=1)

    products = jnp.einsum(
        "pti,pio->pto",
        _transform(np.linalg.inv(_powers(6)).T, tiles).reshape(36, -1, inputs),
        _transform(_powers(3), kernel).reshape(36, inputs, outputs),
    )
    blocks = _transform(_powers(TILE).T, products).reshape(TILE, TILE, batch, down, across, outputs)
    maps = blocks.transpose(2, 3, 0, 4, 1, 5).reshape(batch, down * TILE, across * TILE, outputs)
    return maps[:, : height - 2, : width - 2]


def _powers(terms: int) -> Float[np.ndarray, "6 terms"]:
    """Takes a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _transform(matrix: np.ndarray, squares: Array) -> Array:
    """Apply `matrix` along both sides of the square that `squares` starts with."""
    both = jnp.asarray(np.kron(matrix, matrix), jnp.float32)
    return materialise(both @ materialise(squares.reshape(both.shape[1], -1)))
