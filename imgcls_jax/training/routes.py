"""How a training step differs between a CPU and an accelerator, outside the layers."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, subjaxprs

from imgcls_jax.layers.direct import AXES
from imgcls_jax.options import Precision
from imgcls_jax.runtime import devices

LONGEST_UNROLLED_LOOP = 8

Function = Callable[..., Any]


def activation_dtype(precision: Precision) -> Any:
    """The dtype in which the model gets its images and parameters."""
    reduced = devices.resolve_precision(precision) == "bfloat16" and devices.target().accelerator
    return jnp.bfloat16 if reduced else jnp.float32


def is_fast_in_a_loop(step: ClosedJaxpr) -> bool:
    """On a CPU, the gradient of linen's convolution is 150 times slower in a loop.

    There, XLA does not put a convolution's axes into the one order that it has a fast kernel for.
    """
    usual = jax.lax.conv_dimension_numbers((1,) * 4, (1,) * 4, AXES)
    return not devices.target().is_cpu or all(
        equation.params["dimension_numbers"] == usual
        for equation in _equations(step.jaxpr)
        if equation.primitive is jax.lax.conv_general_dilated_p
    )


def scratch_bytes(step: ClosedJaxpr) -> int:
    """A generous guess at the memory that `step` needs, from its convolutions and products."""
    products = jax.lax.conv_general_dilated_p, jax.lax.dot_general_p
    results: list[Any] = [
        x.outvars[0].aval for x in _equations(step.jaxpr) if x.primitive in products
    ]
    return 4 * sum(result.size * result.dtype.itemsize for result in results)


def summing_in_float32(function: Function) -> Function:
    """`function`, but an accelerator accumulates each of its bfloat16 sums in float32.

    The gradient of a bias, or of any parameter that is broadcast, is a sum over the batch and its
    pixels. JAX writes it in the model's dtype, and 256 + 1 is 256 in bfloat16.
    """

    def widen(equation: JaxprEqn) -> JaxprEqn:
        operand: Any = equation.invars[0].aval if equation.invars else None
        if equation.primitive is not jax.lax.reduce_sum_p or operand.dtype != jnp.bfloat16:
            return equation
        axes = equation.params["axes"]
        wide = jax.jit(lambda x: x.sum(axes, dtype=jnp.float32).astype(x.dtype))
        (call,) = jax.make_jaxpr(wide)(operand).eqns
        return equation.replace(primitive=call.primitive, params=call.params)

    return _on_an_accelerator(widen, function)


def unrolling(function: Function) -> Function:
    """`function`, but an accelerator unrolls its short loops. Each would split the CUDA graph."""

    def unroll(equation: JaxprEqn) -> JaxprEqn:
        is_loop = equation.primitive is jax.lax.scan_p
        if not is_loop or not 0 < equation.params["length"] <= LONGEST_UNROLLED_LOOP:
            return equation
        return equation.replace(params=equation.params | {"unroll": equation.params["length"]})

    return _on_an_accelerator(unroll, function)


def _on_an_accelerator(rule: Callable[[JaxprEqn], JaxprEqn], function: Function) -> Function:
    """Apply `rule` to each operation that `function` traces, so that it holds for any model."""

    def rewrite(value: Any) -> Any:
        if isinstance(value, Jaxpr):
            inner = (x.replace(params=rewrite_each(x.params)) for x in value.eqns)
            return value.replace(eqns=[rule(equation) for equation in inner])
        if type(value) is tuple:  # such as the branches of a `cond`
            return tuple(map(rewrite, value))
        return value.map_jaxpr(rewrite) if isinstance(value, ClosedJaxpr) else value

    def rewrite_each(params: dict[str, Any]) -> dict[str, Any]:
        return {name: rewrite(value) for name, value in params.items()}

    @wraps(function)
    def rewritten(*args: Any, **options: Any) -> Any:
        if not devices.target().accelerator or jax.config.values["jax_disable_jit"]:
            return function(*args, **options)
        program, shapes = jax.make_jaxpr(lambda: function(*args, **options), return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(rewrite(program))())

    return rewritten


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from _equations(inner)
