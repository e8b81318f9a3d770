"""A network that uses nothing from `imgcls_jax.layers`."""

import flax.linen as nn
from jaxtyping import Array

from imgcls_jax import Experiment


class StockLinen(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images: Array, *, train: bool) -> Array:
        x = images
        for width in (32, 64):
            x = nn.BatchNorm(use_running_average=not train)(nn.Conv(width, (3, 3))(x))
            x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
        x = nn.relu(nn.Dense(256)(x.reshape(len(x), -1)))
        return nn.Dense(self.num_classes)(x)


experiment = Experiment(data="cifar10", model=StockLinen)
