"""A network that learns in few epochs, after Keller Jordan's airbench (arXiv:2404.00498)."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from imgcls_jax import layers
from imgcls_jax.errors import UserError
from imgcls_jax.models.initializers import identity_first


class WhitenedCNN(nn.Module):
    """A whitening layer on 2x2 patches, then blocks of two convolutions and one pooling.

    Give the experiment `initialise=models.whiten` and `frozen=("whiten/*",)`.

    Attributes:
        num_classes: The number of logits. An experiment takes it from the data.
        widths: The channels of each block.
        stride: The stride of the whitening layer. 2 leaves a quarter of the positions.
    """

    num_classes: int
    widths: tuple[int, ...] = (64, 256, 256)
    stride: int = 1

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"], *, train: bool) -> Float[Array, "n k"]:
        conv = partial(layers.Conv, kernel_size=(3, 3), use_bias=False, kernel_init=identity_first)
        norm = partial(layers.BatchNorm, use_running_average=not train, use_scale=False)
        features = 2 * 4 * images.shape[-1]  # each direction of a patch, with both signs
        x = nn.gelu(layers.Conv(features, (2, 2), self.stride, "VALID", name="whiten")(images))
        for width in self.widths:
            x = nn.gelu(norm()(layers.max_pool(conv(width)(x), (2, 2), strides=(2, 2))))
            x = nn.gelu(norm()(conv(width)(x)))
        head = layers.Dense(
            self.num_classes, use_bias=False, kernel_init=nn.initializers.normal(1), name="head"
        )
        return head(jnp.max(x, axis=(1, 2))) / x.shape[-1]


def whiten(variables: dict[str, Any], images: Float[np.ndarray, "n h w c"]) -> dict[str, Any]:
    """An `initialise` function that sets the first layer to whiten the image's patches.

    Args:
        variables: The random variables of a model with a convolution named "whiten".
        images: Some training images, as the model sees them.

    Returns:
        Variables whose first layer has uncorrelated outputs of variance 1 on those images.
    """
    if "whiten" not in variables["params"]:
        raise UserError('models.whiten needs a convolution named "whiten", as WhitenedCNN has.')
    shape = variables["params"]["whiten"]["kernel"].shape
    windows = np.lib.stride_tricks.sliding_window_view(images, shape[:3], axis=(1, 2, 3))
    patches = windows.reshape(-1, np.prod(shape[:3]))
    variances, directions = np.linalg.eigh(np.cov(patches, rowvar=False))
    # The floor keeps directions that hold only noise from being blown up.
    matrix = directions / np.sqrt(variances + 5e-4 * images.var() + 1e-12)
    matrix = np.hstack([matrix, -matrix])
    layer = {"kernel": matrix.reshape(shape), "bias": -patches.mean(0, np.float64) @ matrix}
    return variables | {"params": variables["params"] | {"whiten": layer}}
