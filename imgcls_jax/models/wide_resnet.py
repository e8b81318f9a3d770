"""Wide ResNets, whose blocks have BatchNorm and ReLU before each convolution."""

from functools import partial

import flax.linen as nn
from jaxtyping import Array, Float

from imgcls_jax import layers
from imgcls_jax.models import resnet
from imgcls_jax.models.resnet import Maps
from imgcls_jax.models.stochastic_depth import drop_path

conv = partial(resnet.conv, kernel_init=nn.initializers.he_normal())
norm = partial(layers.BatchNorm, momentum=0.9)


class WideBlock(nn.Module):
    width: int
    stride: int
    dropout: float
    drop_rate: float

    @nn.compact
    def __call__(self, x: Maps, train: bool) -> Maps:
        activated = nn.relu(norm(not train, name="bn1")(x))
        y = conv(self.width, 3, self.stride, "conv1")(activated)
        y = nn.relu(norm(not train, name="bn2")(y))
        y = conv(self.width, 3, 1, "conv2")(nn.Dropout(self.dropout, deterministic=not train)(y))
        if x.shape != y.shape:
            x = conv(self.width, 1, self.stride, "shortcut")(activated)
        return x + drop_path(y, self.drop_rate, train)


class WideResNet(nn.Module):
    """WRN-depth-widen, for small images (Zagoruyko and Komodakis, 2016, arXiv:1605.07146).

    Attributes:
        num_classes: The number of logits. An experiment takes it from the data.
        depth: The number of convolutions, such as 16, 28 or 40.
        widen: The factor k, by which the stages are wider than 16, 32 and 64 channels.
        dropout: The dropout rate between a block's two convolutions. The paper also tries 0.3.
        stochastic_depth: The chance that training skips the last block. Earlier ones have less.
    """

    num_classes: int
    depth: int = 28
    widen: int = 10
    dropout: float = 0
    stochastic_depth: float = 0

    @nn.compact
    def __call__(self, images: Maps, *, train: bool) -> Float[Array, "n k"]:
        x = conv(16, 3, 1, "conv1")(images)
        kind = partial(WideBlock, dropout=self.dropout)
        depths = [resnet.blocks_per_stage(self.depth, other_layers=4)] * 3
        for block in resnet.stages(kind, 16 * self.widen, depths, self.stochastic_depth):
            x = block(x, train)
        x = nn.relu(norm(not train, name="bn")(x))
        return layers.Dense(self.num_classes, name="fc")(x.mean((1, 2)))
