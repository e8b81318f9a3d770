"""Everything that changes from one step to the next."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, UInt32


class TrainState(flax.struct.PyTreeNode):
    step: Int[Array, ""]
    key_data: UInt32[Array, "..."]  # never changes: a step's key is this folded with its number
    params: Any
    buffers: dict[str, Any]  # the model's other collections, such as BatchNorm's statistics
    optimizer_state: optax.OptState

    @property
    def variables(self) -> dict[str, Any]:
        return {"params": self.params, **self.buffers}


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
) -> TrainState:
    @jax.jit
    def initialise(key: Array) -> TrainState:
        weights_key, steps_key = jax.random.split(key)
        # In training mode, so that parts which only training uses get their weights too.
        buffers = lasting(model.init(weights_key, jnp.zeros((1, *image_shape)), train=True))
        params = buffers.pop("params")
        key_data = jax.random.key_data(steps_key)
        return TrainState(jnp.int32(0), key_data, params, buffers, optimizer.init(params))

    return initialise(jax.random.key(seed))
