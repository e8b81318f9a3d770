"""Optimizers: functions from a schedule to an optax transformation, and ways to combine them."""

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
from imgcls_jax.models.families import relative_depths
from imgcls_jax.models.patterns import first_matches

Optimizer = Callable[[optax.Schedule], optax.GradientTransformation]


def adamw(schedule: optax.Schedule, **options: Any) -> optax.GradientTransformation:
    """AdamW (Loshchilov and Hutter, 2019, arXiv:1711.05101), with no decay of biases and norms.

    Args:
        schedule: The learning rate at each step.
        options: For `optax.adamw`, such as `weight_decay`.

    Returns:
        An optax transformation.
    """
    return optax.adamw(schedule, mask=partial(jax.tree.map, lambda x: x.ndim > 1), **options)


def muon(
    schedule: optax.Schedule, *, momentum: float = 0.6, iterations: int = 3
) -> optax.GradientTransformation:
    """Muon, or orthogonalised momentum (Jordan et al., 2024), for kernels that BatchNorm follows.

    Each kernel is held at a norm of 1 for each output. So the learning rate is the size of a step
    relative to the kernel, and no weight decay is needed. Do not use it where BatchNorm's
    statistics are fixed: there the rescaling would destroy pretrained weights.

    Args:
        schedule: The learning rate at each step.
        momentum: The decay of the gradients' moving average.
        iterations: The number of Newton-Schulz steps that orthogonalise an update.

    Returns:
        An optax transformation.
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
    """Multiply an optimizer's learning rate.

    Args:
        optimizer: A function from a schedule to an optax transformation, such as `optax.adam`.
        factor: Multiplies the schedule's rate.

    Returns:
        An optimizer, for `Experiment(optimizer=...)` or for the other functions here.
    """
    return partial(_scaled, optimizer, factor)


def grouped(groups: Mapping[str, Optimizer]) -> Optimizer:
    """Parameter groups: a different optimizer for each part of the model.

    Args:
        groups: Shell patterns and their optimizers. A parameter gets the first that fits its path.

    Returns:
        An optimizer, for `Experiment(optimizer=...)` or for the other functions here.

    Example:
        optimizers.grouped({"head/*": optimizers.scaled(optax.adam, 10), "*": optimizers.adamw})
    """
    return partial(_grouped, groups)


def layer_decay(optimizer: Optimizer, first: float = 0.05) -> Optimizer:
    """Layer-wise rate decay for `models.pretrained` (Clark et al., 2020, arXiv:2003.10555).

    Early layers hold the most general features, so fine-tuning should change them least.

    Args:
        optimizer: The one that trains.
        first: The share of the learning rate that the backbone's stem gets. It rises by the same
            factor from each block to the next, to the whole rate after the last block.

    Returns:
        An optimizer, for `Experiment(optimizer=...)` or for the other functions here.
    """
    return partial(_layer_decay, optimizer, first)


def averaged(optimizer: Optimizer, decay: float = 0.99) -> Optimizer:
    """Also keep an exponential moving average (EMA) of the parameters, and score that.

    Args:
        optimizer: The one that trains.
        decay: The share of the average that each step keeps. It warms up, so the average never
            reaches back much beyond the last tenth of the steps.

    Returns:
        An optimizer, for `Experiment(optimizer=...)` or for the other functions here.
    """
    return partial(_averaged, optimizer, decay)


def lookahead(optimizer: Optimizer, sync_period: int = 5, slow_step: float = 0.5) -> Optimizer:
    """Lookahead (Zhang et al., 2019, arXiv:1907.08610). The slow parameters are scored.

    Args:
        optimizer: The one that trains the fast parameters.
        sync_period: The steps between two updates of the slow parameters.
        slow_step: The share of the way to the fast parameters that each such update goes.

    Returns:
        An optimizer, for `Experiment(optimizer=...)`.
    """
    return partial(_lookahead, optimizer, sync_period, slow_step)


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


def _layer_decay(
    optimizer: Optimizer, first: float, schedule: optax.Schedule
) -> optax.GradientTransformation:
    def decayed(updates: Any, _: Any) -> Any:
        if "backbone" not in updates:
            raise UserError("layer_decay needs a model from models.pretrained.")
        body = updates["backbone"]
        scaled_body = {
            name: optax.tree.scale(first ** (1 - depth), body[name])
            for name, depth in relative_depths(body).items()
        }
        return updates | {"backbone": scaled_body}

    return optax.chain(optimizer(schedule), optax.stateless(decayed))


class Average(NamedTuple):
    """The state that `averaged` adds. Checkpoints store its fields by these names."""

    steps: Array
    averaged_params: Any


def _averaged(
    optimizer: Optimizer, decay: float, schedule: optax.Schedule
) -> optax.GradientTransformation:
    inner = optax.with_extra_args_support(optimizer(schedule))

    def init(params: Any) -> Any:
        if any(map(_is_masked, flatten_dict(params).values())):
            raise UserError("Put optimizers.averaged around grouped, not inside it.")
        return inner.init(params), Average(jnp.int32(0), params)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        inner_state, (steps, average) = state
        updates, inner_state = inner.update(updates, inner_state, params, **extra_args)
        kept = jnp.minimum(decay, steps / (steps + 10))
        latest = eval_params(optax.apply_updates(params, updates), inner_state)
        average = optax.incremental_update(latest, average, 1 - kept)
        return updates, (inner_state, Average(steps + 1, average))

    return optax.GradientTransformationExtraArgs(init, update)


class Slow(NamedTuple):
    """The state that `lookahead` adds."""

    slow_params: Any


def _lookahead(
    optimizer: Optimizer, sync_period: int, slow_step: float, schedule: optax.Schedule
) -> optax.GradientTransformation:
    inner = optax.lookahead(optimizer(schedule), sync_period, slow_step)

    def init(params: Any) -> Any:
        return inner.init(optax.LookaheadParams(params, params)), Slow(params)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        inner_state, (slow,) = state
        both: Any
        both, inner_state = inner.update(updates, inner_state, optax.LookaheadParams(params, slow))
        return both.fast, (inner_state, Slow(optax.apply_updates(slow, both.slow)))

    return optax.GradientTransformation(init, update)


def eval_params(params: Any, state: optax.OptState) -> Any:
    """The parameters to validate, save and score, which are not always those being trained.

    Args:
        params: Those that the optimizer updates.
        state: Its state.

    Returns:
        The EMA for `averaged`, the averaged sequence for `optax.contrib.schedule_free`, the
        unperturbed parameters for `optax.contrib.sam`, the slow ones for `lookahead`, and `params`
        for any other optimizer.
    """

    def is_special(node: Any) -> bool:
        return isinstance(
            node, Average | Slow | optax.contrib.SAMState | optax.contrib.ScheduleFreeState
        )

    def whole(part: Any) -> Any:  # within `grouped`, a state has only its own group's parameters
        return jax.tree.map(
            lambda x, y: y if _is_masked(x) else x, part, params, is_leaf=_is_masked
        )

    for node in filter(is_special, jax.tree.leaves(state, is_special)):
        if isinstance(node, Average):
            params = node.averaged_params
        elif isinstance(node, Slow):
            params = whole(node.slow_params)
        elif isinstance(node, optax.contrib.ScheduleFreeState):
            params = optax.contrib.schedule_free_eval_params(node._replace(z=whole(node.z)), params)
        else:
            # Unless SAM is opaque, `params` are perturbed between syncs, and `cache` is not.
            if node.cache is not None:
                params = optax.tree.where(node.steps_since_sync == 0, params, whole(node.cache))
            params = eval_params(params, node.opt_state)
    return params


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)
