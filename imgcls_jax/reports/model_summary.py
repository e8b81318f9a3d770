"""A model's layers with their output shapes and counts, found without computing anything."""

import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from imgcls_jax.errors import UserError
from imgcls_jax.evaluation.score import count_parameters
from imgcls_jax.runtime.text import table
from imgcls_jax.training.sown import without_sown

LARGE_SIDE = 2**13


def model_summary(model: nn.Module, image_shape: tuple[int, ...], num_classes: int) -> str:
    """Also checks that the model fits the data, since this is the first time they meet."""
    try:
        inspect.signature(model.__call__).bind("images", train=False)
    except TypeError:
        raise UserError(f"{type(model).__name__}.__call__ must take (images, *, train).") from None
    shapes: dict[str, tuple[int, ...]] = {}

    def note_shape(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        output = method(*args, **kwargs)
        if isinstance(output, jax.Array):
            if output.size == 0:
                raise too_small
            if len(context.module.path) == 1:
                shapes[context.module.path[0]] = output.shape[1:]
        return output

    too_small = UserError(
        f"Images of {_by(image_shape[:2])} pixels shrink to nothing in this model. "
        "Raise --image-size."
    )

    def initialise(shape: tuple[int, ...]) -> Any:
        with nn.intercept_methods(note_shape):
            return model.init_with_output(jax.random.key(0), jnp.zeros((1, *shape)), train=False)

    try:
        logits, variables = jax.eval_shape(lambda: initialise(image_shape))
    except ZeroDivisionError as error:  # as from reshaping or initialising an empty array
        try:
            jax.eval_shape(lambda: initialise((LARGE_SIDE, LARGE_SIDE, image_shape[2])))
        except ZeroDivisionError:  # then the size is not the cause
            raise error from None
        raise too_small from None
    variables = without_sown(variables)
    if getattr(logits, "shape", None) != (1, num_classes):
        raise UserError(f"The model must return logits of shape (images, {num_classes}).")
    # A bare parameter, or a layer that gives several arrays, has a count but no one shape.
    names = dict.fromkeys([*shapes, *(name for kind in variables.values() for name in kind)])
    counts = {x: count_parameters([kind.get(x) for kind in variables.values()]) for x in names}
    rows = [(name, _by(shapes.get(name, ())), f"{count:,}") for name, count in counts.items()]
    total = (type(model).__name__, "", f"{count_parameters(variables):,}")
    return table([("Layer", "Output", "Parameters"), *rows, total])


def _by(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
