"""The vision transformer, with timm's layout and names."""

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
norm = partial(nn.LayerNorm, epsilon=1e-6)


class EncoderBlock(nn.Module):
    heads: int
    hidden: int
    drop_rate: float

    @nn.compact
    def __call__(self, x: Tokens, train: bool) -> Tokens:
        count, length, width = x.shape
        qkv = dense(3 * width, name="attn_qkv")(norm(name="norm1")(x))
        query, key, value = jnp.unstack(qkv.reshape(count, length, 3, self.heads, -1), axis=2)
        attended = jax.nn.dot_product_attention(query, key, value).reshape(x.shape)
        x = x + drop_path(dense(width, name="attn_proj")(attended), self.drop_rate, train)

        y = nn.gelu(dense(self.hidden, name="mlp_fc1")(norm(name="norm2")(x)), approximate=False)
        return x + drop_path(dense(width, name="mlp_fc2")(y), self.drop_rate, train)


class ViT(nn.Module):
    """A vision transformer (Dosovitskiy et al., 2021, arXiv:2010.11929), by default ViT-Ti/16.

    It takes images of any size. Sides that are no multiple of `patch` are padded with zeros.

    Attributes:
        num_classes: The number of logits. An experiment takes it from the data.
        patch: The side of a patch, in pixels. 4 suits images of 32x32.
        width: The size of a token. ViT-S has 384 and ViT-B 768.
        depth: The number of encoder blocks.
        heads: The number of attention heads. ViT-S has 6 and ViT-B 12.
        mlp_ratio: How many times wider than a token each block's hidden layer is.
        class_token: Classify by a learned extra token. Otherwise, by the mean of all tokens.
        stochastic_depth: The chance that training skips the last block. Earlier ones have less.
    """

    num_classes: int
    patch: int = 16
    width: int = 192
    depth: int = 12
    heads: int = 3
    mlp_ratio: float = 4
    class_token: bool = True
    stochastic_depth: float = 0

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"], *, train: bool) -> Float[Array, "n k"]:
        if self.width % self.heads:
            raise UserError(f"width must be a multiple of {self.heads} heads, not {self.width}.")
        side = (self.patch, self.patch)
        x = layers.Conv(self.width, side, strides=side, name="patch_embed_proj")(images)
        x = x.reshape(len(x), -1, self.width)
        if self.class_token:
            token = self.param("cls_token", nn.initializers.zeros, (1, 1, self.width))
            x = jnp.concatenate([jnp.repeat(token, len(x), axis=0), x], axis=1)
        x = x + self.param("pos_embed", nn.initializers.normal(0.02), (1, *x.shape[1:]))

        hidden = round(self.mlp_ratio * self.width)
        for number, rate in enumerate(drop_rates(self.stochastic_depth, self.depth)):
            x = EncoderBlock(self.heads, hidden, rate, name=f"blocks_{number}")(x, train)
        features = norm(name="norm")(x[:, 0] if self.class_token else x.mean(1))
        return dense(self.num_classes, name="head")(features)
