"""A batch's gradient in slices, of which only one has its activations in memory at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from imgcls_jax.batch import Batch
from imgcls_jax.training.routes import is_fast_in_a_loop
from imgcls_jax.training.state import TrainState

Result = tuple[Any, Any, Any]  # gradients, sums, and the model's buffers


def in_slices(
    differentiate: Callable[[TrainState, Batch, Array], Result],
    slices: int,
    state: TrainState,
    batch: Batch,
    key: Array,
) -> Result:
    """Gradients and sums are added up. Buffers are handed from each slice to the next."""
    if slices == 1:
        return differentiate(state, batch, key)
    compiled = jax.jit(differentiate)  # so that it is traced once

    def part(number: int) -> Batch:
        # Every so many images, and not a block of them, so that all devices have some.
        return jax.tree.map(
            lambda x: x.reshape(-1, slices, *x.shape[1:])[:, number] if x.ndim else x, batch
        )

    def add(number: int, so_far: Result) -> Result:
        *totals, buffers = so_far
        # XLA would run unrolled slices side by side, unless each needs the last one's gradients.
        failed = jnp.isnan(sum(x.ravel()[:1].sum() for x in jax.tree.leaves(totals)))
        piece = part(number)
        piece = piece.replace(images=jnp.where(failed, jnp.nan, piece.images))
        slice_key = jax.random.fold_in(key, number)
        *more, buffers = compiled(state.replace(buffers=buffers), piece, slice_key)
        return *jax.tree.map(jnp.add, totals, more), buffers

    with jax.disable_jit(False):
        traced = compiled.trace(state, part(0), key)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), traced.out_info[:2])
    unroll = not is_fast_in_a_loop(traced.jaxpr)
    return jax.lax.fori_loop(0, slices, add, (*zeros, state.buffers), unroll=unroll)
