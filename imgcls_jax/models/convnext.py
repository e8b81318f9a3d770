"""ConvNeXt and ConvNeXt V2, with timm's layout and names."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from imgcls_jax import layers
from imgcls_jax.models.resnet import Maps

norm = partial(nn.LayerNorm, epsilon=1e-6, use_fast_variance=False)


class ConvNeXtBlock(nn.Module):
    v2: bool

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        width = x.shape[-1]
        y = layers.Conv(width, (7, 7), feature_group_count=width, name="conv_dw")(x)
        y = layers.Dense(4 * width, name="mlp_fc1")(norm(name="norm")(y))
        y = nn.gelu(y, approximate=False)
        y = layers.Dense(width, name="mlp_fc2")(self.response_norm(y) if self.v2 else y)
        if not self.v2:
            y *= self.param("gamma", nn.initializers.constant(1e-6), (width,))
        return x + y

    def response_norm(self, x: Maps) -> Maps:
        """Global response normalisation, which makes the channels compete."""
        gain, bias = (
            self.param(f"mlp_grn_{name}", nn.initializers.zeros, x.shape[-1:])
            for name in ("weight", "bias")
        )
        lengths = jnp.sqrt(jnp.square(x).sum((1, 2), keepdims=True) + 1e-20)  # a finite gradient
        return x + gain * x * lengths / (lengths.mean(-1, keepdims=True) + 1e-6) + bias


class ConvNeXt(nn.Module):
    """ConvNeXt (Liu et al., 2022, arXiv:2201.03545), by default ConvNeXt-T.

    Its images must be at least 32 pixels a side.

    Attributes:
        num_classes: The number of logits. With 0, it returns its pooled features.
        widths: The channels of each stage.
        depths: The number of blocks in each stage.
        v2: Use the blocks of ConvNeXt V2 (Woo et al., 2023, arXiv:2301.00808).
        overlapping_stem: Start with two 3x3 convolutions, the first of this width, and not one 4x4.
    """

    num_classes: int
    widths: tuple[int, ...] = (96, 192, 384, 768)
    depths: tuple[int, ...] = (3, 3, 9, 3)
    v2: bool = False
    overlapping_stem: int = 0

    @nn.compact
    def __call__(self, images: Maps, *, train: bool) -> Float[Array, "n k"]:
        if self.overlapping_stem:
            x = layers.Conv(self.overlapping_stem, (3, 3), 2, 1, name="stem_0")(images)
            x = norm(name="stem_2")(layers.Conv(self.widths[0], (3, 3), 2, 1, name="stem_1")(x))
        else:
            x = layers.Conv(self.widths[0], (4, 4), 4, "VALID", name="stem_0")(images)
            x = norm(name="stem_1")(x)
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            if stage:
                x = norm(name=f"stages_{stage}_downsample_0")(x)
                x = layers.Conv(width, (2, 2), 2, "VALID", name=f"stages_{stage}_downsample_1")(x)
            for number in range(depth):
                x = ConvNeXtBlock(self.v2, name=f"stages_{stage}_blocks_{number}")(x)
        x = norm(name="head_norm")(x.mean((1, 2)))
        return layers.Dense(self.num_classes, name="head_fc")(x) if self.num_classes else x
