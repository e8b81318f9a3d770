"""Matrix products, written the way that XLA's CPU library runs them fastest."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from imgcls_jax.layers.mode import materialise

PARTS = 32


def product(a: Float[Array, "... k"], b: Float[Array, "k m"]) -> Float[Array, "... m"]:
    """Accumulated in float32, whatever the operands are."""
    rows = jnp.dot(_as_rows(a), b, preferred_element_type=jnp.float32)
    return rows.reshape(*a.shape[:-1], b.shape[1])


def sum_of_outer_products(
    a: Float[Array, "... k"], b: Float[Array, "... m"]
) -> Float[Array, "k m"]:
    a, b = _as_rows(a), _as_rows(b)
    # A small result gives the cores too little to share, so each sums parts of its own.
    size = a.shape[1] * b.shape[1]
    is_small = size <= max(len(a), min(8 * len(a), 2**14))
    if a.dtype == jnp.float32 and len(a) % PARTS == 0 and is_small:
        a, b = (rows.reshape(PARTS, -1, rows.shape[1]) for rows in (a, b))
        return materialise(jnp.einsum("pnk,pnm->pkm", a, b)).sum(0)
    return jnp.einsum("nk,nm->km", a, b, preferred_element_type=jnp.float32)


def transposed(matrix: Float[Array, "k m"]) -> Float[Array, "m k"]:
    """A real copy. When XLA folds a transpose into a product, it turns bfloat16 to float32."""
    return in_row_order(materialise(matrix).T)


def in_row_order(array: Array) -> Array:
    """Stored with its last axis innermost, as XLA's fast kernels need, even after a transpose."""
    return materialise(array.ravel()).reshape(array.shape)


def _as_rows(array: Float[Array, "... k"]) -> Float[Array, "n k"]:
    return array.reshape(-1, array.shape[-1])
