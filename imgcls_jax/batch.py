"""What a training step, and an augmentation inside it, works on."""

from collections.abc import Callable

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt8


class Batch(flax.struct.PyTreeNode):
    images: Float[Array, "n h w c"]  # from 0 to 1
    labels: Float[Array, "n classes"]  # one-hot, until an augmentation mixes them
    weights: Float[Array, " n"]  # 0 for the repeats that fill an epoch's last batch
    indices: Int[Array, " n"]  # each image's place in the training set
    epoch: Int[Array, ""]  # from 0


Augmentation = Callable[[PRNGKeyArray, Batch], Batch]
PerExample = Callable[[Float[Array, "n classes"], Float[Array, "n classes"]], Float[Array, " n"]]


def make_batch(
    images: UInt8[ArrayLike, "n h w c"], labels: Int[ArrayLike, " n"], num_classes: int
) -> Batch:
    one_hot = jax.nn.one_hot(labels, num_classes)
    count = len(one_hot)
    pixels = jnp.asarray(images, jnp.float32) / 255
    return Batch(pixels, one_hot, jnp.ones(count), jnp.arange(count), jnp.int32(0))


def rescale(images: Float[Array, "..."], pixel_range: tuple[float, float]) -> Float[Array, "..."]:
    """Stretch images that run from 0 to 1 over the range that a model is trained on."""
    low, high = pixel_range
    return low + (high - low) * images
