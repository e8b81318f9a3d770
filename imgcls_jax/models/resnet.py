"""ResNets for ImageNet and for CIFAR. They have timm's layout and names, so its weights load."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from imgcls_jax import layers
from imgcls_jax.errors import UserError
from imgcls_jax.models.squeeze import squeeze_and_excite
from imgcls_jax.models.stochastic_depth import drop_path, drop_rates

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Maps = Float[Array, "n h w c"]


def conv(width: int, side: int, stride: int, name: str, **options: Any) -> nn.Module:
    # "SAME" would pad a strided layer on one side only, and PyTorch pads both.
    return layers.Conv(width, (side, side), stride, side // 2, use_bias=False, name=name, **options)


class Block(nn.Module):
    width: int
    stride: int
    norm: Callable[..., nn.Module]
    conv: Callable[..., nn.Module]
    drop_rate: float
    bottleneck: bool = False
    projects: bool = True  # where the shape changes. Otherwise the shortcut is padded with zeros.
    pools: bool = False  # before it projects, in place of a stride
    widen: float = 1  # a bottleneck's inner channels
    groups: int = 1
    squeeze: bool = False

    @nn.compact
    def __call__(self, x: Maps, train: bool) -> Maps:
        shapes = [(self.width, 3, self.stride, 1), (self.width, 3, 1, 1)]
        if self.bottleneck:
            inner, outputs = round(self.widen * self.width), 4 * self.width
            shapes = [(inner, 1, 1, 1), (inner, 3, self.stride, self.groups), (outputs, 1, 1, 1)]
        y = x
        for number, (*shape, groups) in enumerate(shapes, start=1):
            y = self.conv(*shape, name=f"conv{number}", feature_group_count=groups)(y)
            y = self.norm(name=f"bn{number}")(y)
            y = nn.relu(y) if number < len(shapes) else y
        if self.squeeze:
            y = squeeze_and_excite(y, max(8, y.shape[-1] // 16), nn.sigmoid, ("se_fc1", "se_fc2"))
        if x.shape != y.shape or (self.stride > 1 and self.projects):
            x = self.shortcut(x, y.shape[-1])
        return nn.relu(x + drop_path(y, self.drop_rate, train))

    def shortcut(self, x: Maps, width: int) -> Maps:
        if not self.projects:
            x = x[:, :: self.stride, :: self.stride]
            return jnp.pad(x, [(0, 0)] * 3 + [(0, width - x.shape[-1])])
        stride, first = (1, 1) if self.pools else (self.stride, 0)
        if self.pools and self.stride > 1:
            x = nn.avg_pool(x, (2, 2), (2, 2), "SAME", count_include_pad=False).astype(x.dtype)
        x = self.conv(width, 1, stride, f"downsample_{first}")(x)
        return self.norm(name=f"downsample_{first + 1}")(x)


def stages(
    block: Callable[..., nn.Module], width: int, depths: Sequence[int], stochastic_depth: float
) -> Iterator[nn.Module]:
    """Each stage after the first halves the maps' sides and doubles their channels."""
    rates = iter(drop_rates(stochastic_depth, sum(depths)))
    for stage, depth in enumerate(depths):
        for number in range(depth):
            stride, name = 2 if stage and not number else 1, f"layer{stage + 1}_{number}"
            yield block(width * 2**stage, stride, drop_rate=next(rates), name=name)


def blocks_per_stage(depth: int, other_layers: int) -> int:
    """A CIFAR network has three stages, and two convolutions in a block."""
    blocks, left = divmod(depth - other_layers, 6)
    if blocks < 1 or left:
        examples = ", ".join(str(6 * n + other_layers) for n in range(1, 6))
        raise UserError(f"depth must be 6n + {other_layers}, such as {examples}, not {depth}.")
    return blocks


class ResNet(nn.Module):
    """An ImageNet ResNet (He et al., 2016, arXiv:1512.03385), such as `ResNet18` or `ResNet50`.

    It takes colour or grey pixels from 0 to 1, and normalises them as ImageNet's were.

    Attributes:
        num_classes: The number of logits. With 0, it returns its pooled features.
        depths: The number of residual blocks in each stage.
        bottleneck: Use blocks of three convolutions, and not of two.
        fixed_statistics: Keep BatchNorm's pretrained mean and variance during training.
        stochastic_depth: The chance that training skips the last block. Earlier ones have less.
        stem: The width of one 7x7 convolution, or those of three 3x3 ones.
        inner_width: The channels inside the first bottlenecks. Wide ResNets and ResNeXts have more.
        groups: Of each bottleneck's 3x3 convolution, as in ResNeXt (arXiv:1611.05431).
        pooled_shortcuts: Shrink a shortcut by averaging, as in ResNet-D (arXiv:1812.01187).
        squeeze: End each block with squeeze and excitation (arXiv:1709.01507).
        normalise: False takes pixels that are already normalised.
    """

    num_classes: int
    depths: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False
    fixed_statistics: bool = False
    stochastic_depth: float = 0
    stem: tuple[int, ...] = (64,)
    inner_width: int = 64
    groups: int = 1
    pooled_shortcuts: bool = False
    squeeze: bool = False
    normalise: bool = True

    @nn.compact
    def __call__(self, images: Maps, *, train: bool) -> Float[Array, "n k"]:
        norm = partial(layers.BatchNorm, use_running_average=self.fixed_statistics or not train)
        mean, std = jnp.array([IMAGENET_MEAN, IMAGENET_STD], images.dtype)
        x = (images - mean) / std if self.normalise else images
        if len(self.stem) == 1:
            x = conv(self.stem[0], 7, 2, "conv1")(x)
        else:
            x = nn.relu(norm(name="conv1_1")(conv(self.stem[0], 3, 2, "conv1_0")(x)))
            x = nn.relu(norm(name="conv1_4")(conv(self.stem[1], 3, 1, "conv1_3")(x)))
            x = conv(self.stem[2], 3, 1, "conv1_6")(x)
        x = nn.relu(layers.max_pool(norm(name="bn1")(x), (3, 3), (2, 2), ((1, 1), (1, 1))))
        kind = partial(
            Block,
            norm=norm,
            conv=conv,
            bottleneck=self.bottleneck,
            pools=self.pooled_shortcuts,
            widen=self.inner_width / 64,
            groups=self.groups,
            squeeze=self.squeeze,
        )
        for block in stages(kind, 64, self.depths, self.stochastic_depth):
            x = block(x, train)
        x = x.mean((1, 2))
        head = partial(layers.Dense, kernel_init=nn.initializers.zeros, name="fc")
        return head(self.num_classes)(x) if self.num_classes else x


ResNet18 = partial(ResNet, depths=(2, 2, 2, 2))
ResNet50 = partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True)


class CifarResNet(nn.Module):
    """The ResNets for small images of He et al., 2016 (arXiv:1512.03385, section 4.2).

    As in the paper, shortcuts have no parameters, which it calls option A.

    Attributes:
        num_classes: The number of logits. An experiment takes it from the data.
        depth: The number of layers. The paper has 20, 32, 44, 56 and 110.
        width: The channels of the first stage.
        stochastic_depth: The chance that training skips the last block. Earlier ones have less.
    """

    num_classes: int
    depth: int = 20
    width: int = 16
    stochastic_depth: float = 0

    @nn.compact
    def __call__(self, images: Maps, *, train: bool) -> Float[Array, "n k"]:
        norm = partial(layers.BatchNorm, use_running_average=not train, momentum=0.9)
        he_conv = partial(conv, kernel_init=nn.initializers.he_normal())
        x = nn.relu(norm(name="bn1")(he_conv(self.width, 3, 1, "conv1")(images)))
        kind = partial(Block, norm=norm, conv=he_conv, projects=False)
        depths = [blocks_per_stage(self.depth, other_layers=2)] * 3
        for block in stages(kind, self.width, depths, self.stochastic_depth):
            x = block(x, train)
        return layers.Dense(self.num_classes, name="fc")(x.mean((1, 2)))
