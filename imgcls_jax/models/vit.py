"""The vision transformer, with timm's layout and names."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from imgcls_jax import layers
from imgcls_jax.errors import UserError
from imgcls_jax.models.stochastic_depth import drop_path, drop_rates

Tokens = Float[Array, "n tokens width"]

dense = partial(layers.Dense, kernel_init=nn.initializers.glorot_uniform())


class EncoderBlock(nn.Module):
    heads: int
    hidden: int
    drop_rate: float
    layer_scale: bool
    norm: Callable[..., nn.Module]

    @nn.compact
    def __call__(self, x: Tokens, train: bool, wanted: int | None = None) -> Tokens:
        """Only the first `wanted` tokens are computed, which saves most of a last block's work."""
        count, length, width = x.shape
        qkv = dense(3 * width, name="attn_qkv")(self.norm(name="norm1")(x))
        query, key, value = jnp.unstack(qkv.reshape(count, length, 3, self.heads, -1), axis=2)
        x, query = x[:, :wanted], query[:, :wanted]
        attended = jax.nn.dot_product_attention(query, key, value).reshape(x.shape)
        x = x + self.branch(dense(width, name="attn_proj")(attended), "ls1_gamma", train)

        y = dense(self.hidden, name="mlp_fc1")(self.norm(name="norm2")(x))
        y = dense(width, name="mlp_fc2")(nn.gelu(y, approximate=False))
        return x + self.branch(y, "ls2_gamma", train)

    def branch(self, y: Tokens, name: str, train: bool) -> Tokens:
        if self.layer_scale:
            y *= self.param(name, nn.initializers.constant(1e-5), y.shape[-1:])
        return drop_path(y, self.drop_rate, train)


class ViT(nn.Module):
    """A vision transformer (Dosovitskiy et al., 2021, arXiv:2010.11929), by default ViT-Ti/16.

    It takes images of any size. Sides that are no multiple of `patch` are padded with zeros.

    Attributes:
        num_classes: The number of logits. With 0, it returns its pooled features.
        patch: The side of a patch, in pixels. 4 suits images of 32x32.
        width: The size of a token. ViT-S has 384 and ViT-B 768.
        depth: The number of encoder blocks.
        heads: The number of attention heads. ViT-S has 6 and ViT-B 12.
        mlp_ratio: How many times wider than a token each block's hidden layer is.
        class_token: Classify by a learned extra token. Otherwise, by the mean of all tokens.
        stochastic_depth: The chance that training skips the last block. Earlier ones have less.
        layer_scale: Give each block's branches a learned gain, as DeiT III and DINOv2 do.
        registers: More learned tokens, which nothing reads (Darcet et al., arXiv:2309.16588).
        distilled: Classify by a second learned token too, as a distilled DeiT does.
        clip: Normalise the tokens before the first block, with CLIP's epsilon throughout.
    """

    num_classes: int
    patch: int = 16
    width: int = 192
    depth: int = 12
    heads: int = 3
    mlp_ratio: float = 4
    class_token: bool = True
    stochastic_depth: float = 0
    layer_scale: bool = False
    registers: int = 0
    distilled: bool = False
    clip: bool = False

    @property
    def extra_tokens(self) -> int:
        """Those that come before the patches."""
        return self.class_token + self.distilled + self.registers

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"], *, train: bool) -> Float[Array, "n k"]:
        if self.width % self.heads:
            raise UserError(f"width must be a multiple of {self.heads} heads, not {self.width}.")
        side = (self.patch, self.patch)
        x = layers.Conv(self.width, side, strides=side, name="patch_embed_proj")(images)
        x = x.reshape(len(x), -1, self.width)
        counts = {"reg": self.registers, "dist": self.distilled, "cls": self.class_token}
        for name, count in counts.items():
            if count:
                tokens = self.param(
                    f"{name}_token", nn.initializers.zeros, (1, int(count), self.width)
                )
                x = jnp.concatenate([jnp.repeat(tokens, len(x), axis=0), x], axis=1)
        x = x + self.param("pos_embed", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        norm = partial(nn.LayerNorm, epsilon=1e-5 if self.clip else 1e-6)
        x = norm(name="norm_pre")(x) if self.clip else x

        hidden, read = round(self.mlp_ratio * self.width), self.class_token + self.distilled or None
        for number, rate in enumerate(drop_rates(self.stochastic_depth, self.depth)):
            name, is_last = f"blocks_{number}", number == self.depth - 1
            block = EncoderBlock(self.heads, hidden, rate, self.layer_scale, norm, name=name)
            x = block(x, train, read if is_last else None)
        x = x if read else x[:, self.extra_tokens :].mean(1)
        x = norm(name="norm")(x).reshape(len(x), -1)
        return dense(self.num_classes, name="head")(x) if self.num_classes else x
