"""Initialisers that linen lacks."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

# Other frameworks' defaults, so that a reference network starts as its original.
KERAS = nn.initializers.glorot_uniform()
PYTORCH = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def identity_first(key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
    """A convolution's kernel whose first outputs copy its inputs. Any others are random."""
    rows, columns, inputs, outputs = shape
    copies = jnp.zeros(shape, dtype).at[rows // 2, columns // 2].set(jnp.eye(inputs, outputs))
    return copies.at[..., inputs:].set(PYTORCH(key, shape, dtype)[..., inputs:])
