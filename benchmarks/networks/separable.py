"""A 5x5 stem and depthwise-separable blocks, which the layers were not tuned on."""

from functools import partial

import flax.linen as nn
from jaxtyping import Array

from imgcls_jax import Experiment, layers


class Separable(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images: Array, *, train: bool) -> Array:
        norm = partial(layers.BatchNorm, use_running_average=not train)
        x = nn.relu(layers.Conv(16, (5, 5))(images))
        for width in (32, 64, 128):
            x = layers.max_pool(x, (2, 2), (2, 2))
            x = layers.Conv(x.shape[-1], (3, 3), feature_group_count=x.shape[-1])(x)
            x = nn.relu(norm()(layers.Conv(width, (1, 1))(x)))
        return layers.Dense(self.num_classes)(x.mean((1, 2)))


experiment = Experiment(data="cifar10", model=Separable)
