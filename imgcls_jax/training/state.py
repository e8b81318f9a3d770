"""Everything that changes from one step to the next."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.core
import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, UInt32

from imgcls_jax import patterns
from imgcls_jax.errors import UserError


class TrainState(flax.struct.PyTreeNode):
    step: Int[Array, ""]
    key_data: UInt32[Array, "..."]  # never changes: a step's key is this folded with its number
    params: Any
    frozen_params: Any  # kept apart, so that they cost no gradient and no optimizer sees them
    buffers: dict[str, Any]  # the model's other collections, such as BatchNorm's statistics
    optimizer_state: optax.OptState

    @property
    def variables(self) -> dict[str, Any]:
        return {"params": patterns.merge(self.params, self.frozen_params), **self.buffers}

    @property
    def variables_to_score(self) -> dict[str, Any]:
        """With the average from `optimizers.averaged`, if there is one."""
        average = optax.tree.get(self.optimizer_state, "averaged_params", default=self.params)
        return self.replace(params=average).variables


def lasting(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Without the collections that `sow` fills, which grow by a value at every call."""

    def is_sown(value: Any) -> bool:
        return isinstance(value, tuple)

    return {
        name: collection
        for name, collection in variables.items()
        if name == "params" or not any(map(is_sown, jax.tree.leaves(collection, is_sown)))
    }


def create_state(
    model: nn.Module,
    optimizer: optax.GradientTransformation,
    image_shape: tuple[int, ...],
    seed: int = 0,
    *,
    initialise: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    frozen: Sequence[str] = (),
) -> TrainState:
    """`initialise` replaces the random variables. `frozen` has patterns for parameters' paths."""

    @jax.jit
    def draw(key: Array) -> tuple[dict[str, Any], Array]:
        weights_key, steps_key = jax.random.split(key)
        # In training mode, so that parts which only training uses get their weights too.
        variables = model.init(weights_key, jnp.zeros((1, *image_shape)), train=True)
        return lasting(variables), jax.random.key_data(steps_key)

    @jax.jit
    def assemble(buffers: dict[str, Any], key_data: Array) -> TrainState:
        params, frozen_params = patterns.split(buffers.pop("params"), frozen)
        if not params:
            raise UserError("Every parameter is frozen. Leave some to train.")
        # Copies, since a step cannot reuse memory that the optimizer's state shares with `params`.
        optimizer_state = jax.tree.map(jnp.copy, optimizer.init(params))
        return TrainState(jnp.int32(0), key_data, params, frozen_params, buffers, optimizer_state)

    variables, key_data = draw(jax.random.key(seed))
    return assemble(_initialised(variables, initialise) if initialise else variables, key_data)


def _initialised(variables: dict[str, Any], initialise: Callable[..., Any]) -> dict[str, Any]:
    shapes = jax.tree.map(np.shape, variables)
    dtypes = jax.tree.map(jnp.result_type, variables)
    variables = flax.core.unfreeze(initialise(variables))
    if jax.tree.map(np.shape, variables) != shapes:
        raise UserError("initialise must return all the variables, each in the shape that it had.")
    return jax.tree.map(jnp.asarray, variables, dtypes)
