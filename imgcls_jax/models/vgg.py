"""A VGG-like network whose blocks pass their input along beside their output."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from imgcls_jax import layers
from imgcls_jax.models.initializers import KERAS


class VGGLike(nn.Module):
    """Blocks of 3x3 convolutions with pooling between them, then two hidden dense layers.

    Attributes:
        num_classes: The number of logits. An experiment takes it from the data.
        widths: The channels of each block.
        depths: The number of convolutions in each block. None: 2.
        skips: Which blocks append their input to their output. None: all.
        hidden: The units of each hidden layer.
        dropout: The dropout rate between the hidden layers.
        kernel_init: Draws the initial weights.
    """

    num_classes: int
    widths: tuple[int, ...] = (32, 64, 128, 256)
    depths: tuple[int, ...] | None = None
    skips: tuple[bool, ...] | None = None
    hidden: int = 1024
    dropout: float = 0.5
    kernel_init: nn.initializers.Initializer = KERAS

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"], *, train: bool) -> Float[Array, "n k"]:
        conv = partial(layers.Conv, kernel_size=(3, 3), kernel_init=self.kernel_init)
        dense = partial(layers.Dense, kernel_init=self.kernel_init)
        norm = partial(layers.BatchNorm, use_running_average=not train, epsilon=1e-3)
        depths = self.depths or (2,) * len(self.widths)
        skips = self.skips or (True,) * len(self.widths)

        x = images
        for block, (width, depth, skip) in enumerate(zip(self.widths, depths, skips, strict=True)):
            y = norm()(conv(width)(x))
            for _ in range(depth - 1):
                y = norm()(conv(width)(nn.relu(y)))
            parts = [y, x] if skip else [y]
            if block < len(self.widths) - 1:  # pooling first gives the same for less work
                parts = [layers.max_pool(part, (2, 2), strides=(2, 2)) for part in parts]
            x = nn.relu(jnp.concatenate(parts, axis=-1))

        x = x.reshape(len(x), -1)
        x = nn.relu(norm()(dense(self.hidden)(x)))
        x = nn.Dropout(self.dropout, deterministic=not train)(x)
        x = nn.relu(norm()(dense(self.hidden)(x)))
        return dense(self.num_classes)(x)
