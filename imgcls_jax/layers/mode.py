"""Which route the layers take as a function is traced (tuned, portable or plain), and its dtype."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

from imgcls_jax.runtime import devices

# Unlike a global, a user context is part of jit's cache key, so a change traces afresh.
_routes = jax.make_user_context(default_value="tuned")
_bfloat16_products = jax.make_user_context(default_value=False)
_int8_convolutions = jax.make_user_context(default_value=False)


def plain() -> AbstractContextManager[Any]:
    """Make every tuned layer linen's own, as forward-mode derivatives need.

    Returns:
        A context manager: `with layers.plain(): ...`
    """
    return _routes("plain")


def portable() -> AbstractContextManager[Any]:
    """Take only the routes that suit inference on every device, as a stored graph needs."""
    return _routes("portable")


def bfloat16_products(enabled: bool = True) -> AbstractContextManager[Any]:
    """Let tuned layers round the operands of their matrix products to bfloat16."""
    return _bfloat16_products(enabled)


def int8_convolutions(enabled: bool = True) -> AbstractContextManager[Any]:
    """Let the convolutions that gain from it round their operands to int8."""
    return _int8_convolutions(enabled)


def is_plain() -> bool:
    return _routes.value == "plain"


def is_tuned() -> bool:
    return _routes.value == "tuned"


def is_tuned_for_cpu() -> bool:
    return is_tuned() and not devices.target().accelerator


def is_portable() -> bool:
    return _routes.value == "portable"


def product_dtype() -> Any:
    return jnp.bfloat16 if _bfloat16_products.value else jnp.float32


def has_int8_convolutions() -> bool:
    return _int8_convolutions.value


def materialise(array: jax.Array) -> jax.Array:
    """Have XLA store `array`, where it would compute it again inside each of its consumers."""
    if is_tuned() and devices.target().accelerator:  # there, memory is dearer than arithmetic
        return array
    return jax.lax.optimization_barrier(array)
