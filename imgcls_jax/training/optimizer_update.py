"""The call of `optimizer.update`, for optimizers that need more than the gradients."""

from typing import Any

import jax
import optax
from jaxtyping import Array

from imgcls_jax.training.routes import unrolling
from imgcls_jax.training.state import TrainState


def optimizer_update(
    optimizer: optax.GradientTransformation, gradients: Any, state: TrainState, **offered: Any
) -> tuple[optax.Updates, optax.OptState]:
    """`optimizer.update(gradients, state.optimizer_state, state.params, **offered)`."""
    optimizer_state = _with_sam_on_schedule(state.optimizer_state, state.step)
    return unrolling(call_update)(optimizer, (gradients, optimizer_state, state.params), **offered)


def call_update(
    optimizer: optax.GradientTransformation, arguments: tuple, **offered: Any
) -> tuple[optax.Updates, optax.OptState]:
    """Call `optimizer.update`, with those of the extra arguments that it takes.

    Args:
        optimizer: An optax transformation.
        arguments: The gradients, the optimizer's state and the parameters.
        offered: Such as `value` and `grad_fn`.

    Returns:
        The updates and the new state.
    """
    try:
        return optax.with_extra_args_support(optimizer).update(*arguments, **offered)
    except TypeError as error:
        # No signature can tell, since a chain hands every argument to all of its parts.
        refused = [
            name for name in offered if f"unexpected keyword argument '{name}'" in str(error)
        ]
        if not refused:
            raise
    del offered[refused[0]]
    return call_update(optimizer, arguments, **offered)


def _with_sam_on_schedule(state: optax.OptState, step: Array) -> optax.OptState:
    """Unless it is opaque, SAM counts every second step, and would end half way down a schedule."""

    def is_sam(node: Any) -> bool:
        return isinstance(node, optax.contrib.SAMState) and node.cache is not None

    def is_count(node: Any) -> bool:
        return getattr(node, "_fields", None) == ("count",)  # the state of a schedule

    def set_counts(sam: Any) -> Any:
        return jax.tree.map(
            lambda x: x._replace(count=step) if is_count(x) else x, sam, is_leaf=is_count
        )

    return jax.tree.map(lambda x: set_counts(x) if is_sam(x) else x, state, is_leaf=is_sam)
