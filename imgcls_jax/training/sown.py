"""Values that a model gives to linen's `self.sow`, of which the losses are trained on."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array

from imgcls_jax.errors import UserError

SOWN = ("losses", "intermediates")  # the collections that a training step reads


def without_sown(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Without the collections that `sow` fills, which grow by a value at every call."""

    def is_sown(value: Any) -> bool:
        return isinstance(value, tuple)

    return {
        name: collection
        for name, collection in variables.items()
        if name == "params"
        or not (name in SOWN or any(map(is_sown, jax.tree.leaves(collection, is_sown))))
    }


def sown_losses(losses: Any, with_more_images: Callable[[], Any]) -> list[tuple[str, Array]]:
    """Each loss's name, and its value as a scalar or for each image.

    `nn.scan` stacks its layers' values, and they are added up. The length of an axis cannot tell
    layers from images, so this compares with the shapes that a larger batch gives.
    """
    named = _by_name(losses)
    if not any(jnp.ndim(value) for _, value in named):
        return named
    sums = []
    for (name, value), (_, other) in zip(named, _by_name(with_more_images()), strict=True):
        shape = jnp.shape(value)
        if shape[:-1] != other.shape[:-1]:
            raise UserError(
                f"The sown loss {name} has shape {shape}. Sow a scalar, or a value for each image."
            )
        axes = range(len(shape) - (shape != other.shape))
        sums.append((name, jnp.sum(value, tuple(axes))))
    return sums


def _by_name(losses: Any) -> list[tuple[str, Any]]:
    pairs = sorted(flatten_dict(losses).items())
    return [(path[-1], value) for path, values in pairs for value in jax.tree.leaves(values)]


def refuse_lost_losses(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
    """An interceptor for `model.init`. linen's `sow` only returns False if it stores nothing."""
    module = context.module

    def sow(col: str, name: str, *rest: Any, **options: Any) -> bool:
        is_stored = type(module).sow(module, col, name, *rest, **options)
        if col == "loss":
            raise UserError(f'To train on {name}, sow it into "losses", not "loss".')
        if col == "losses" and not is_stored:
            raise UserError(
                f'The sown loss {name} would be lost. Add "losses": 0 to the variable_axes of the '
                "nn.scan or nn.vmap around it."
            )
        return is_stored

    if module.scope is not None:  # a bound module is a copy, which lives for this one call
        vars(module)["sow"] = sow
    return method(*args, **kwargs)
