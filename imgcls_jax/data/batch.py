"""What a training step, and an augmentation inside it, works on."""

from collections.abc import Callable

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt8


class Batch(flax.struct.PyTreeNode):
    """The images of one training step. `batch.replace(images=...)` gives a changed copy.

    Attributes:
        images: Pixels from 0 to 1.
        labels: One-hot, until an augmentation such as mixup blends them.
        weights: 1 for each image, and 0 for the repeats that fill an epoch's last batch.
        indices: Each image's place in the training set.
        epoch: Counted from 0.
    """

    images: Float[Array, "n h w c"]
    labels: Float[Array, "n classes"]
    weights: Float[Array, " n"]
    indices: Int[Array, " n"]
    epoch: Int[Array, ""]


Augmentation = Callable[[PRNGKeyArray, Batch], Batch]
PerExample = Callable[[Float[Array, "n classes"], Float[Array, "n classes"]], Float[Array, " n"]]


def make_batch(
    images: UInt8[ArrayLike, "n h w c"], labels: Int[ArrayLike, " n"], num_classes: int
) -> Batch:
    """Make a batch for the step that `make_train_step` gives.

    Args:
        images: Pixels from 0 to 255.
        labels: The class of each image, counted from 0.
        num_classes: The length of a one-hot label.

    Returns:
        The batch, with its pixels scaled to run from 0 to 1.
    """
    one_hot = jax.nn.one_hot(labels, num_classes)
    count = len(one_hot)
    pixels = jnp.asarray(images, jnp.float32) / 255
    return Batch(pixels, one_hot, jnp.ones(count), jnp.arange(count), jnp.int32(0))


def rescale(images: Float[Array, "..."], pixel_range: tuple[float, float]) -> Float[Array, "..."]:
    """Scale pixels that run from 0 to 1 to the range that a model is trained on."""
    low, high = pixel_range
    return low + (high - low) * images
