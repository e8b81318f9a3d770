"""Rounding has a gradient of 0, which JAX would give without a word."""

from typing import Any

import jax

from imgcls_jax.errors import UserError


def refuse_gradient(values: jax.Array, message: str) -> jax.Array:
    """The same values. Differentiating through them raises a `UserError` with `message`."""

    def refuse(primals: Any, tangents: Any) -> Any:
        raise UserError(message)

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return identity(values)
