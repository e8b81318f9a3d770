"""Squeeze and excitation (Hu et al., 2018, arXiv:1709.01507)."""

from collections.abc import Callable

import flax.linen as nn
from jaxtyping import Array, Float


def squeeze_and_excite(
    maps: Float[Array, "n h w c"],
    width: int,
    gate: Callable[[Array], Array],
    names: tuple[str, str],
) -> Float[Array, "n h w c"]:
    """Scale each channel by a gate that has seen the whole image. Call it inside a module."""
    hidden = nn.relu(nn.Dense(width, name=names[0])(maps.mean((1, 2), keepdims=True)))
    return maps * gate(nn.Dense(maps.shape[-1], name=names[1])(hidden))
