"""Changing each operation that a function traces, so that a rule holds for any model."""

import operator
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

Function = Callable[..., Any]
Rule = Callable[[JaxprEqn], JaxprEqn]


def rewritten(rule: Rule, function: Function) -> Function:
    """`function`, with `rule` applied to each of its operations, however deeply it is nested."""

    def rewrite(value: Any) -> Any:
        if isinstance(value, Jaxpr):
            inner = (x.replace(params=rewrite_each(x.params)) for x in value.eqns)
            return value.replace(eqns=[rule(equation) for equation in inner])
        if isinstance(value, tuple):  # such as the branches of a `cond`
            parts = tuple(map(rewrite, value))
            return (
                value if all(map(operator.is_, parts, value)) else tuple.__new__(type(value), parts)
            )
        return value.map_jaxpr(rewrite) if isinstance(value, ClosedJaxpr) else value

    def rewrite_each(params: dict[str, Any]) -> dict[str, Any]:
        return {name: rewrite(value) for name, value in params.items()}

    def call(*args: Any, **options: Any) -> Any:
        if jax.config.values["jax_disable_jit"]:
            return function(*args, **options)
        program, shapes = jax.make_jaxpr(lambda: function(*args, **options), return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(rewrite(program))())

    call.__name__ = getattr(function, "func", function).__name__  # as logs and profiles show it
    return call


def as_call_of(function: Function, equation: JaxprEqn) -> JaxprEqn:
    """An operation that computes `function` of the same operands."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*(x.aval for x in equation.invars)).eqns
    return equation.replace(primitive=call.primitive, params=call.params)
