"""ResNets (He et al., 2015) with timm's layout and names, so that its weights load."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from imgcls_jax import layers

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Maps = Float[Array, "n h w c"]


def conv(width: int, side: int, stride: int, name: str) -> nn.Module:
    # "SAME" would pad a strided layer on one side only, and PyTorch pads both.
    return layers.Conv(width, (side, side), stride, side // 2, use_bias=False, name=name)


class Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool
    norm: Callable[..., nn.Module]

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        shapes = [(self.width, 3, self.stride), (self.width, 3, 1)]
        if self.bottleneck:
            shapes = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        y = x
        for number, shape in enumerate(shapes, start=1):
            y = self.norm(name=f"bn{number}")(conv(*shape, name=f"conv{number}")(y))
            y = nn.relu(y) if number < len(shapes) else y
        if x.shape != y.shape or self.stride > 1:
            x = self.norm(name="downsample_1")(conv(y.shape[-1], 1, self.stride, "downsample_0")(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    """An ImageNet ResNet (He et al., 2016, arXiv:1512.03385), such as `ResNet18` or `ResNet50`.

    It takes colour or grey pixels from 0 to 1, and normalises them as ImageNet's were.

    Attributes:
        num_classes: The number of logits. An experiment takes it from the data.
        depths: The number of residual blocks in each stage.
        bottleneck: Use blocks of three convolutions, and not of two.
        fixed_statistics: Keep BatchNorm's pretrained mean and variance during training.
    """

    num_classes: int
    depths: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False
    fixed_statistics: bool = False

    @nn.compact
    def __call__(self, images: Maps, *, train: bool) -> Float[Array, "n k"]:
        norm = partial(layers.BatchNorm, use_running_average=self.fixed_statistics or not train)
        mean, std = jnp.array([IMAGENET_MEAN, IMAGENET_STD], images.dtype)
        x = norm(name="bn1")(conv(64, 7, 2, "conv1")((images - mean) / std))
        x = nn.relu(layers.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1))))
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                stride, name = 2 if stage and not block else 1, f"layer{stage + 1}_{block}"
                x = Block(64 * 2**stage, stride, self.bottleneck, norm, name=name)(x)
        head = layers.Dense(self.num_classes, kernel_init=nn.initializers.zeros, name="fc")
        return head(x.mean((1, 2)))


ResNet18 = partial(ResNet, depths=(2, 2, 2, 2))
ResNet50 = partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True)
