"""Gradient accumulation: only one micro-batch has its activations in memory at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from imgcls_jax.data.batch import Batch
from imgcls_jax.training.routes import is_fast_in_a_loop
from imgcls_jax.training.state import TrainState

Result = tuple[Any, Any, dict[str, Any]]  # gradients, sums, and the state's changed fields


def accumulate_gradients(
    compute_gradients: Callable[[TrainState, Batch, Array], Result],
    micro_batches: int,
    state: TrainState,
    batch: Batch,
    key: Array,
) -> Result:
    """Gradients and sums are added up. Each micro-batch sees the last one's buffers and `extra`."""
    if micro_batches == 1:
        return compute_gradients(state, batch, key)
    compiled = jax.jit(compute_gradients)  # so that it is traced once

    def micro_batch(number: int) -> Batch:
        # Every k-th image, and not a block, so that each device has part of each micro-batch.
        return jax.tree.map(
            lambda x: x.reshape(-1, micro_batches, *x.shape[1:])[:, number] if x.ndim else x, batch
        )

    def add(number: int, so_far: Result) -> Result:
        *totals, changes = so_far
        part, part_key = _only_after(totals, micro_batch(number)), jax.random.fold_in(key, number)
        *more, changes = compiled(state.replace(**changes), part, part_key)
        return *jax.tree.map(jnp.add, totals, more), changes

    with jax.disable_jit(False):
        traced = compiled.trace(state, micro_batch(0), key)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), traced.out_info[:2])
    unchanged = {name: getattr(state, name) for name in traced.out_info[2]}
    unroll = not is_fast_in_a_loop(traced.jaxpr)
    return jax.lax.fori_loop(0, micro_batches, add, (*zeros, unchanged), unroll=unroll)


def _only_after(totals: Any, batch: Batch) -> Batch:
    """The same batch, which XLA cannot start on before it has computed `totals`.

    Without this, XLA runs unrolled micro-batches side by side, and saves no memory.
    """
    return jax.lax.optimization_barrier((totals, batch))[1]
