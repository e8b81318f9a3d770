"""Everything that changes from one step to the next."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.core
import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, UInt32

from imgcls_jax.errors import UserError
from imgcls_jax.models import patterns
from imgcls_jax.optimizers import eval_params
from imgcls_jax.training.sown import refuse_lost_losses, without_sown


class TrainState(flax.struct.PyTreeNode):
    """All that a step changes, and so all that a checkpoint needs to resume. See `create_state`.

    Attributes:
        step: How many steps have been taken.
        key_data: The run's random key. It never changes: each step folds its number into it.
        params: The parameters that are trained.
        frozen_params: The others. They cost no gradient, and no optimizer sees them.
        buffers: The model's other collections, such as BatchNorm's statistics.
        optimizer_state: Such as Adam's moments.
        extra: An objective's own state, which is never exported or counted.
    """

    step: Int[Array, ""]
    key_data: UInt32[Array, "..."]
    params: Any
    frozen_params: Any
    buffers: dict[str, Any]
    optimizer_state: optax.OptState
    extra: Any = None

    @property
    def variables(self) -> dict[str, Any]:
        """For `model.apply`."""
        return {"params": patterns.merge(self.params, self.frozen_params), **self.buffers}

    @property
    def eval_variables(self) -> dict[str, Any]:
        """With the parameters that the optimizer means to be scored, such as their EMA."""
        return self.replace(params=eval_params(self.params, self.optimizer_state)).variables


def create_state(
    model: nn.Module,
    optimizer: optax.GradientTransformation,
    image_shape: tuple[int, ...],
    seed: int = 0,
    *,
    initialise: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    frozen: Sequence[str] = (),
    init_extra: Callable[[Any], Any] | None = None,
) -> TrainState:
    """Initialise a model and its optimizer.

    Args:
        model: A linen module that takes `(images, *, train)`.
        optimizer: An optax transformation.
        image_shape: Height, width and channels.
        seed: Decides the initial weights, and the random draws of every step.
        initialise: Replaces the random variables, for example with pretrained ones.
        frozen: Patterns, such as "Conv_0/*", for the parameters that are not trained.
        init_extra: Makes an objective's own state from the parameters.

    Returns:
        The state before the first step.
    """

    @jax.jit
    def draw(key: Array) -> tuple[dict[str, Any], Array]:
        weights_key, steps_key = jax.random.split(key)
        # In training mode, so that parts which only training uses get their weights too.
        with nn.intercept_methods(refuse_lost_losses):
            variables = model.init(weights_key, jnp.zeros((1, *image_shape)), train=True)
        return without_sown(variables), jax.random.key_data(steps_key)

    @jax.jit
    def assemble(buffers: dict[str, Any], key_data: Array) -> TrainState:
        params, frozen_params = patterns.split(buffers.pop("params"), frozen)
        if not params:
            raise UserError("Every parameter is frozen. Leave some to train.")
        # Copies, since a step cannot reuse memory that the optimizer's state shares with `params`.
        optimizer_state = jax.tree.map(jnp.copy, optimizer.init(params))
        if isinstance(optimizer_state, optax.LookaheadState):  # it needs two sets of parameters
            raise UserError("In place of optax.lookahead, use optimizers.lookahead(optax.adam).")
        return TrainState(jnp.int32(0), key_data, params, frozen_params, buffers, optimizer_state)

    variables, key_data = draw(jax.random.key(seed))
    state = assemble(_initialised(variables, initialise) if initialise else variables, key_data)
    extra = init_extra(state.variables["params"]) if init_extra else None
    return state.replace(extra=jax.tree.map(jnp.array, extra))  # copies, for the same reason


def _initialised(variables: dict[str, Any], initialise: Callable[..., Any]) -> dict[str, Any]:
    shapes = jax.tree.map(np.shape, variables)
    dtypes = jax.tree.map(jnp.result_type, variables)
    variables = flax.core.unfreeze(initialise(variables))
    if jax.tree.map(np.shape, variables) != shapes:
        raise UserError("initialise must return all the variables, each in the shape that it had.")
    return jax.tree.map(jnp.asarray, variables, dtypes)
