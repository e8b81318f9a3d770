"""MobileNetV3 (Howard et al., 2019, arXiv:1905.02244), with timm's layout and names."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import flax.linen as nn
from jaxtyping import Array, Float

from imgcls_jax import layers
from imgcls_jax.models.resnet import Maps
from imgcls_jax.models.squeeze import squeeze_and_excite


class Row(NamedTuple):
    """One block, as in the paper's tables."""

    side: int  # of its depthwise convolution
    expanded: int  # channels inside it, or 0 to keep its input's
    outputs: int
    squeezed: int  # the width of its squeeze and excitation, or 0 for none
    stride: int
    relu: bool  # or else hard swish


def conv(
    x: Maps, width: int, side: int, stride: int, name: str, tensorflow: bool, groups: int = 1
) -> Maps:
    padding = "SAME" if tensorflow else side // 2
    layer = partial(layers.Conv, use_bias=False, feature_group_count=groups, name=name)
    return layer(width, (side, side), stride, padding)(x)


class InvertedResidual(nn.Module):
    row: Row
    norm: Callable[..., nn.Module]
    tensorflow: bool

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        row, y, convolve = self.row, x, partial(conv, tensorflow=self.tensorflow)
        activation = nn.relu if row.relu else nn.hard_swish
        norms = (self.norm(name=f"bn{number}") for number in (1, 2, 3))
        if row.expanded:
            y = activation(next(norms)(convolve(y, row.expanded, 1, 1, "conv_pw")))
        width = y.shape[-1]
        y = activation(
            next(norms)(convolve(y, width, row.side, row.stride, "conv_dw", groups=width))
        )
        if row.squeezed:
            names = "se_conv_reduce", "se_conv_expand"
            y = squeeze_and_excite(y, row.squeezed, nn.hard_sigmoid, names)
        y = next(norms)(convolve(y, row.outputs, 1, 1, "conv_pwl" if row.expanded else "conv_pw"))
        return x + y if row.stride == 1 and x.shape == y.shape else y


class MobileNetV3(nn.Module):
    """The body of a MobileNetV3, up to its pooled features. `pretrained` fills in its table."""

    stages: tuple[tuple[Row, ...], ...]
    widths: tuple[int, int, int]  # of the stem, the last convolution and the features
    relu: bool  # outside the blocks
    tensorflow: bool  # its padding and its BatchNorm's epsilon

    @nn.compact
    def __call__(self, images: Maps, *, train: bool) -> Float[Array, "n features"]:
        epsilon = 1e-3 if self.tensorflow else 1e-5
        norm = partial(layers.BatchNorm, use_running_average=not train, epsilon=epsilon)
        activation, (stem, last, features) = nn.relu if self.relu else nn.hard_swish, self.widths
        x = activation(norm(name="bn1")(conv(images, stem, 3, 2, "conv_stem", self.tensorflow)))
        for stage, rows in enumerate(self.stages):
            for number, row in enumerate(rows):
                x = InvertedResidual(row, norm, self.tensorflow, name=f"blocks_{stage}_{number}")(x)
        name = f"blocks_{len(self.stages)}_0"
        x = norm(name=f"{name}_bn1")(conv(x, last, 1, 1, f"{name}_conv", self.tensorflow))
        return activation(layers.Dense(features, name="conv_head")(activation(x).mean((1, 2))))
