"""A residual network with strided and 1x1 convolutions, which the layers were not tuned on."""

from functools import partial

import flax.linen as nn
from jaxtyping import Array

from imgcls_jax import Experiment, layers


class Residual(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images: Array, *, train: bool) -> Array:
        conv = partial(layers.Conv, use_bias=False)
        norm = partial(layers.BatchNorm, use_running_average=not train)
        x = nn.relu(norm()(conv(24, (3, 3))(images)))
        for width, stride in ((24, 1), (48, 2), (96, 2)):
            y = nn.relu(norm()(conv(width, (3, 3), stride)(x)))
            y = norm()(conv(width, (3, 3))(y))
            x = nn.relu(y + (x if stride == 1 else conv(width, (1, 1), stride)(x)))
        return layers.Dense(self.num_classes)(x.mean((1, 2)))


experiment = Experiment(data="cifar10", model=Residual)
