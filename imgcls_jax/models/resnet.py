"""ResNets for ImageNet and for CIFAR. They have timm's layout and names, so its weights load."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from imgcls_jax import layers
from imgcls_jax.errors import UserError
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

    @nn.compact
    def __call__(self, x: Maps, train: bool) -> Maps:
        shapes = [(self.width, 3, self.stride), (self.width, 3, 1)]
        if self.bottleneck:
            shapes = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        y = x
        for number, shape in enumerate(shapes, start=1):
            y = self.norm(name=f"bn{number}")(self.conv(*shape, name=f"conv{number}")(y))
            y = nn.relu(y) if number < len(shapes) else y
        if (x.shape != y.shape or self.stride > 1) and self.projects:
            x = self.conv(y.shape[-1], 1, self.stride, "downsample_0")(x)
            x = self.norm(name="downsample_1")(x)
        elif x.shape != y.shape:
            x = x[:, :: self.stride, :: self.stride]
            x = jnp.pad(x, [(0, 0)] * 3 + [(0, y.shape[-1] - x.shape[-1])])
        return nn.relu(x + drop_path(y, self.drop_rate, train))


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
        num_classes: The number of logits. An experiment takes it from the data.
        depths: The number of residual blocks in each stage.
        bottleneck: Use blocks of three convolutions, and not of two.
        fixed_statistics: Keep BatchNorm's pretrained mean and variance during training.
        stochastic_depth: The chance that training skips the last block. Earlier ones have less.
    """

    num_classes: int
    depths: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False
    fixed_statistics: bool = False
    stochastic_depth: float = 0

    @nn.compact
    def __call__(self, images: Maps, *, train: bool) -> Float[Array, "n k"]:
        norm = partial(layers.BatchNorm, use_running_average=self.fixed_statistics or not train)
        mean, std = jnp.array([IMAGENET_MEAN, IMAGENET_STD], images.dtype)
        x = norm(name="bn1")(conv(64, 7, 2, "conv1")((images - mean) / std))
        x = nn.relu(layers.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1))))
        kind = partial(Block, norm=norm, conv=conv, bottleneck=self.bottleneck)
        for block in stages(kind, 64, self.depths, self.stochastic_depth):
            x = block(x, train)
        head = layers.Dense(self.num_classes, kernel_init=nn.initializers.zeros, name="fc")
        return head(x.mean((1, 2)))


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
