"""Small, plain convolutional networks.

Where a tutorial has ReLU and then max pooling, these pool first: the same function and gradient,
for a quarter of the work.
"""

from functools import partial

import flax.linen as nn
from jaxtyping import Array, Float

from imgcls_jax import layers
from imgcls_jax.models.initializers import KERAS, PYTORCH

pool = partial(layers.max_pool, window_shape=(2, 2), strides=(2, 2))


class SimpleCNN(nn.Module):
    """Blocks of convolution, pooling, BatchNorm and ReLU, then one hidden dense layer.

    Attributes:
        num_classes: The number of logits. An experiment takes it from the data.
        widths: The channels of each block.
        hidden: The units of the hidden layer.
        dropout: The dropout rate after it.
    """

    num_classes: int
    widths: tuple[int, ...] = (32, 64)
    hidden: int = 128
    dropout: float = 0.3

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"], *, train: bool) -> Float[Array, "n k"]:
        x = images
        for width in self.widths:
            x = pool(layers.Conv(width, (3, 3), use_bias=False)(x))
            x = nn.relu(layers.BatchNorm(use_running_average=not train)(x))
        x = nn.relu(layers.Dense(self.hidden)(x.reshape(len(x), -1)))
        x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return layers.Dense(self.num_classes)(x)


class FashionCNN(nn.Module):
    """The three-convolution network of the PyTorch Fashion-MNIST tutorial.

    Attributes:
        num_classes: The number of logits. An experiment takes it from the data.
    """

    num_classes: int

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"], *, train: bool) -> Float[Array, "n k"]:
        conv = partial(layers.Conv, kernel_size=(3, 3), kernel_init=PYTORCH)
        dense = partial(layers.Dense, kernel_init=PYTORCH)
        norm = partial(layers.BatchNorm, use_running_average=not train, momentum=0.9)
        x = pool(norm()(nn.relu(conv(16)(images))))
        x = pool(norm()(nn.relu(conv(32)(x))))
        x = nn.relu(conv(64)(x))
        x = nn.relu(dense(784)(x.reshape(len(x), -1)))
        x = nn.relu(dense(256)(x))
        return dense(self.num_classes)(x)


class SmallCNN(nn.Module):
    """The two-convolution network of the Keras augmentation tutorial.

    Attributes:
        num_classes: The number of logits. An experiment takes it from the data.
    """

    num_classes: int

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"], *, train: bool) -> Float[Array, "n k"]:
        conv = partial(layers.Conv, kernel_size=(3, 3), padding="VALID", kernel_init=KERAS)
        dense = partial(layers.Dense, kernel_init=KERAS)
        x = nn.relu(conv(32)(images))
        x = nn.relu(pool(conv(64)(x)))
        x = nn.relu(dense(128)(x.reshape(len(x), -1)))
        return dense(self.num_classes)(x)


class LandmarkCNN(nn.Module):
    """The three-convolution network of the Keras landmark tutorial.

    Attributes:
        num_classes: The number of logits. An experiment takes it from the data.
    """

    num_classes: int

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"], *, train: bool) -> Float[Array, "n k"]:
        conv = partial(layers.Conv, kernel_size=(3, 3), kernel_init=KERAS)
        dense = partial(layers.Dense, kernel_init=KERAS)
        x = nn.relu(pool(conv(20)(images)))
        x = nn.relu(pool(conv(64, padding="VALID")(x)))
        x = nn.relu(conv(32, padding="VALID")(x))
        x = nn.relu(dense(50)(x.reshape(len(x), -1)))
        return dense(self.num_classes)(x)
