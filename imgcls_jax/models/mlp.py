"""A multilayer perceptron on flattened pixels."""

from collections.abc import Callable

import flax.linen as nn
from jaxtyping import Array, Float

from imgcls_jax import layers
from imgcls_jax.models.initializers import KERAS


class MLP(nn.Module):
    """A multilayer perceptron: dense layers on the flattened pixels.

    Attributes:
        num_classes: The number of logits. An experiment takes it from the data.
        hidden: The units of each hidden layer. `()` gives a linear classifier.
        activation: Follows each hidden layer.
        kernel_init: Draws the initial weights.
    """

    num_classes: int
    hidden: tuple[int, ...] = (128,)
    activation: Callable[[Array], Array] = nn.relu
    kernel_init: nn.initializers.Initializer = KERAS

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"], *, train: bool) -> Float[Array, "n k"]:
        x = images.reshape(len(images), -1)
        for width in self.hidden:
            x = self.activation(layers.Dense(width, kernel_init=self.kernel_init)(x))
        return layers.Dense(self.num_classes, kernel_init=self.kernel_init)(x)
