"""A dense layer whose products suit a CPU: in bfloat16 for large weights, and on tokens."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from imgcls_jax.layers import patches
from imgcls_jax.layers.mode import is_tuned_for_cpu, product_dtype
from imgcls_jax.layers.products import product, transposed
from imgcls_jax.layers.windows import Window

Rows = Float[Array, "batch features"]
Matrix = Float[Array, "inputs outputs"]


def _route(x: Array, kernel: Array, dimensions: Any, precision: Any = None) -> Array:
    """Stands in for `lax.dot_general`, as `nn.Dense` calls it."""
    usual = is_tuned_for_cpu() and x.dtype == kernel.dtype == jnp.float32 and precision is None
    if usual and x.ndim > 2 and x.size:  # on tokens, it is a convolution with a window of one
        maps = x.reshape(len(x), 1, -1, x.shape[-1])
        y = patches.convolve(maps, kernel[None, None], Window(), product_dtype())
        return y.reshape(*x.shape[:-1], -1)
    if usual and x.ndim == 2 and product_dtype() == jnp.bfloat16 and kernel.size >= 2**18:
        return _dense(x, kernel)
    return jax.lax.dot_general(x, kernel, dimensions, precision)


class Dense(nn.Dense):
    """`flax.linen.Dense`, with the same arguments and parameters. A CPU can run it in bfloat16."""

    dot_general: Callable[..., Array] | None = _route


@jax.custom_vjp
def _dense(x: Rows, kernel: Matrix) -> Rows:
    return _forward(x, kernel)[0]


def _forward(x: Rows, kernel: Matrix) -> tuple[Rows, tuple[Rows, Matrix]]:
    x, kernel = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    return product(x, kernel), (x, kernel)


def _backward(saved: tuple[Rows, Matrix], gradient: Rows) -> tuple[Rows, Matrix]:
    x, kernel = saved
    gradient = gradient.astype(jnp.bfloat16)
    # Arranged so that only the batch is ever transposed, never the weights.
    return transposed(product(kernel, transposed(gradient))), product(transposed(x), gradient)


_dense.defvjp(_forward, _backward)
