"""Stochastic depth (Huang et al., 2016, arXiv:1603.09382), for each image, as timm has it."""

import flax.linen as nn
import numpy as np
from jaxtyping import Array

from imgcls_jax.errors import UserError


def drop_rates(last: float, blocks: int) -> list[float]:
    """Rising in a straight line, from 0 at the first block."""
    if not 0 <= last < 1:
        raise UserError(f"stochastic_depth must be at least 0 and below 1, not {last}.")
    return np.linspace(0, last, blocks).tolist()


def drop_path(branch: Array, rate: float, train: bool) -> Array:
    """Zero a residual branch for some images, and scale it up for the others."""
    if not rate:
        return branch
    return nn.Dropout(rate, broadcast_dims=range(1, branch.ndim), deterministic=not train)(branch)
