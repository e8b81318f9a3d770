"""The one training loop. It prints and draws nothing."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from imgcls_jax import cluster
from imgcls_jax.batch import Batch, make_batch
from imgcls_jax.errors import UserError
from imgcls_jax.layers import device
from imgcls_jax.training.feed import choose_feed
from imgcls_jax.training.state import TrainState
from imgcls_jax.training.step import TrainStep
from imgcls_jax.training.trainer import Trainer

SECONDS_A_CALL = 0.5  # long enough to hide dispatch, short enough for the progress bar and Ctrl-C
STEPS_A_NORM = 10  # the gradient norm is an average over a sample of steps

Sums = dict[str, float]
Totals = tuple[dict[str, Array], Array]  # sums, and the first step whose loss was not finite, or 0


class Loop:
    """Runs a trainer's steps on all devices, as many to a compiled call as keep their speed."""

    def __init__(self, trainer: Trainer, state: TrainState) -> None:
        self.trainer, order = trainer, trainer.order(0)
        self.feed = choose_feed(trainer.read, len(trainer.labels), order)
        self._labels = cluster.replicate(trainer.labels)
        step = trainer.make_step()
        batch_at = partial(_batch_at, self.feed.pick, trainer.num_classes)
        with jax.disable_jit(False):
            traced = step.trace(state, trainer.abstract_batch(), np.True_)  # type: ignore[attr-defined]
        self._no_sums = dict.fromkeys(traced.out_info[1], 0.0)
        self._on_device = device.can_loop_on_device(traced.jaxpr)
        self._steps_a_call = 1
        self._advance = jax.jit(
            partial(_advance, step, batch_at, self._on_device),
            donate_argnums=0,
            out_shardings=cluster.sharding(),
            compiler_options=device.compiler_options(),
        )

    def run_epoch(
        self,
        state: TrainState,
        sums: Sums | None = None,
        should_pause: Callable[[int], bool] = lambda steps_done: False,
    ) -> tuple[TrainState, Sums]:
        """Train to the end of the epoch, or until any process's `should_pause`.

        Returns the new state and the epoch's sums so far. After a pause, pass both back in.
        """
        step = int(state.step)
        epoch, position = divmod(step, self.trainer.steps_per_epoch)
        order = self.trainer.order(epoch)
        totals = jax.tree.map(np.float32, sums or self._no_sums), np.int32(0)
        totals, placed_order = cluster.replicate((totals, order))
        count, clock = 0, time.perf_counter()
        with closing(self.feed.stretches(order, position)) as stretches:
            stop, paused = position, False
            while position < len(order) and not paused:
                if position == stop:
                    images, stop = next(stretches)
                previous, previous_count = totals, count
                count = min(self._steps_a_call, stop - position)
                data = images, self._labels, placed_order
                state, totals = self._advance(state, totals, data, count)
                # Wait only for the call before this one, so that the device always has work queued.
                _check_finite(previous)
                started, clock = clock, time.perf_counter()
                paused = self._agree(previous_count / (clock - started), should_pause(step))
                step, position = step + count, position + count
        _check_finite(totals)
        return state, jax.tree.map(float, jax.device_get(totals[0]))

    def means(self, sums: Sums) -> dict[str, float]:
        """Over a whole epoch."""
        norms = math.ceil(self.trainer.steps_per_epoch / STEPS_A_NORM)
        means = {name: total / sums["images"] for name, total in sums.items()}
        return means | {"gradient_norm": sums["gradient_norm"] / norms}

    def _agree(self, steps_a_second: float, pause: bool) -> bool:
        """Settle the next call's length, and whether to pause. All processes must do the same."""
        steps = self._steps_a_call
        if self._on_device and steps_a_second:
            most = min(4 * steps, self.trainer.steps_per_epoch)
            steps = max(1, min(int(SECONDS_A_CALL * steps_a_second), most))
        self._steps_a_call, goes_on = cluster.gather([steps, not pause]).min(0).tolist()
        return not goes_on


def _batch_at(
    pick: Callable[..., Array],
    num_classes: int,
    step: Array,
    images: Array,
    labels: Array,
    order: Array,
) -> Batch:
    steps_per_epoch, batch_size = order.shape
    epoch, position = jnp.divmod(step, steps_per_epoch)
    indices = cluster.share_out(order[position])
    is_new = position * batch_size + jnp.arange(batch_size) < len(labels)
    pixels = cluster.share_out(pick(images, position, indices))
    batch = make_batch(pixels, labels[indices], num_classes)
    return batch.replace(weights=is_new.astype(jnp.float32), indices=indices, epoch=epoch)


def _advance(
    step: TrainStep,
    batch_at: Callable[..., Batch],
    on_device: bool,
    state: TrainState,
    totals: Totals,
    data: tuple[Array, Array, Array],
    count: int,
) -> tuple[TrainState, Totals]:
    steps_per_epoch = len(data[2])

    def one_step(_: int, carry: tuple[TrainState, Totals]) -> tuple[TrainState, Totals]:
        state, (sums, failed_step) = carry
        with_norm = state.step % steps_per_epoch % STEPS_A_NORM == 0
        state, more = step(state, batch_at(state.step, *data), with_norm)
        fails_now = (failed_step == 0) & ~jnp.isfinite(more["loss"])
        failed_step = jnp.where(fails_now, state.step, failed_step)
        return state, (jax.tree.map(jnp.add, sums, more), failed_step)

    if not on_device:
        return one_step(0, (state, totals))
    # With a traced count, the bits do not depend on how an epoch is cut into calls.
    return jax.lax.fori_loop(0, count, one_step, (state, totals))


def _check_finite(totals: Totals) -> None:
    if failed_step := int(totals[1]):
        raise UserError(
            f"The loss stopped being finite at step {failed_step}. Try a lower --learning-rate."
        )
