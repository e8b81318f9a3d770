"""Optimizers: functions from a schedule to an optax transformation, and ways to combine them.

optimizers.grouped({"head/*": optimizers.scaled(optax.adam, 10), "*": optimizers.adamw})
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

from imgcls_jax.errors import UserError
from imgcls_jax.patterns import first_matches

Optimizer = Callable[[optax.Schedule], optax.GradientTransformation]


def adamw(schedule: optax.Schedule, **options: Any) -> optax.GradientTransformation:
    """`optax.adamw`, with a weight decay that spares biases and norms."""
    return optax.adamw(schedule, mask=partial(jax.tree.map, lambda x: x.ndim > 1), **options)


def muon(
    schedule: optax.Schedule, *, momentum: float = 0.6, iterations: int = 3
) -> optax.GradientTransformation:
    """Orthogonalised momentum, for kernels that a norm by the batch's own statistics follows.

    Each kernel is held at a length of 1 for each output, so the rate is the size of a step beside
    the kernel's own, and no weight decay is needed. Without such a norm, that length would change
    the function: pretrained weights under fixed statistics would be lost.
    """

    def as_matrix(kernel: Array) -> optax.contrib.MuonDimensionNumbers:
        if kernel.ndim < 2:
            raise UserError('muon takes only kernels. Give it a group such as "Conv_*/kernel".')
        return optax.contrib.MuonDimensionNumbers(tuple(range(kernel.ndim - 1)), kernel.ndim - 1)

    def from_unit_length(update: Array, kernel: Array | None) -> Array:
        assert kernel is not None
        length = jnp.linalg.norm(kernel) / math.sqrt(kernel.shape[-1])
        return update + kernel * (1 / jnp.maximum(length, 1e-12) - 1)

    return optax.chain(
        optax.contrib.scale_by_muon(
            ns_steps=iterations,
            beta=momentum,
            weight_dimension_numbers=partial(jax.tree.map, as_matrix),
        ),
        optax.scale_by_learning_rate(schedule),
        optax.stateless_with_tree_map(from_unit_length),
    )


# These return partials, not closures, so that a run's settings spell out their arguments.


def scaled(optimizer: Optimizer, factor: float) -> Optimizer:
    """`optimizer`, at `factor` times the schedule's rate."""
    return partial(_scaled, optimizer, factor)


def grouped(groups: Mapping[str, Optimizer]) -> Optimizer:
    """Each parameter gets the optimizer of the first pattern that its path fits."""
    return partial(_grouped, groups)


def averaged(optimizer: Optimizer, decay: float = 0.99) -> Optimizer:
    """Also keep a moving average of the weights, which is then validated, saved and scored.

    The decay warms up, so the average never reaches back much beyond the last tenth of the steps.
    """
    return partial(_averaged, optimizer, decay)


def _scaled(
    optimizer: Optimizer, factor: float, schedule: optax.Schedule
) -> optax.GradientTransformation:
    return optimizer(lambda step: factor * schedule(step))


def _grouped(
    groups: Mapping[str, Optimizer], schedule: optax.Schedule
) -> optax.GradientTransformation:
    def labels(params: Any) -> Any:
        matches = first_matches(params, list(groups))
        if left := [path for path, pattern in matches.items() if pattern is None]:
            raise UserError(f'No optimizer takes {"/".join(left[0])}. Add a last group, "*".')
        return unflatten_dict(matches)

    return optax.partition({name: make(schedule) for name, make in groups.items()}, labels)


class Average(NamedTuple):
    steps: Array
    averaged_params: Any


def _averaged(
    optimizer: Optimizer, decay: float, schedule: optax.Schedule
) -> optax.GradientTransformation:
    def follow(updates: Any, state: Average, params: Any = None) -> tuple[Any, Average]:
        kept = jnp.minimum(decay, state.steps / (state.steps + 10))
        latest = optax.apply_updates(params, updates)
        average = optax.incremental_update(latest, state.averaged_params, 1 - kept)
        return updates, Average(state.steps + 1, average)

    def start(params: Any) -> Average:
        if any(isinstance(x, optax.MaskedNode) for x in flatten_dict(params).values()):
            raise UserError("Put optimizers.averaged around grouped, not inside it.")
        return Average(jnp.int32(0), params)

    return optax.chain(optimizer(schedule), optax.GradientTransformation(start, follow))
