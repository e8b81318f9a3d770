"""One compiled call, which picks its own batches and takes several steps.

A CPU's call is a loop of any length, so the bits do not depend on how an epoch is cut into calls.
A GPU would wait for the host after each step of such a loop, to learn whether it goes on. So an
accelerator's calls all have one length, and a short one starts with steps that it discards.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from imgcls_jax.data.batch import Batch, make_batch
from imgcls_jax.errors import UserError
from imgcls_jax.runtime import cluster, compiling, devices
from imgcls_jax.training import routes
from imgcls_jax.training.state import TrainState
from imgcls_jax.training.step import norm
from imgcls_jax.training.trainer import Trainer

STEPS_PER_NORM = 10  # on a CPU, the gradient norm is an average over every tenth step
PIXELS_PER_CALL = 2**23  # at most, so that the progress bar and Ctrl-C stay prompt
PIXELS_OF_OVERHEAD = 2**17  # a guess at what a call costs, beside its steps
MOST_UNROLLED_STEPS = 4


class Totals(NamedTuple):
    sums: dict[str, Array]  # of the epoch so far
    failed_step: Array  # the first whose loss was not finite, or 0


class Data(NamedTuple):
    images: Array  # as the loader gives them
    labels: Array
    order: Array  # (steps, batch)


Carry = tuple[TrainState, Totals]
Pick = Callable[[Array, Array, Array], Array]


class MultiStep:
    """The training step, and how many of them go into one call on the target's devices.

    Attributes:
        length: The steps in each call, or None if the caller may choose any number.
        names: The sums that a step gives.
        norms_per_epoch: What an epoch's sum of gradient norms is divided by.
        scratch_bytes: A generous guess at the memory that a step needs beside the state.
    """

    def __init__(self, trainer: Trainer, state: TrainState) -> None:
        self._trainer, self._accelerator = trainer, devices.target().accelerator
        self._step = cast(Any, trainer.make_step())
        with jax.disable_jit(False):  # with the arguments of `_take_step`, so it is traced once
            options = {"with_gradients": self._accelerator}
            traced = self._step.trace(state, trainer.abstract_batch(), np.False_, **options)
        if _shapes(traced.out_info[0].extra) != _shapes(state.extra):
            raise UserError(
                "The objective must return extra with the shapes and dtypes that init_extra gave "
                f"it: {_shapes(state.extra)}, not {_shapes(traced.out_info[0].extra)}."
            )
        self.names = [name for name in traced.out_info[1] if name != "gradients"]
        self.norms_per_epoch = math.ceil(trainer.steps_per_epoch / STEPS_PER_NORM)
        self.scratch_bytes = routes.scratch_bytes(traced.jaxpr)
        self._loops = routes.is_fast_in_a_loop(traced.jaxpr)
        self.length = self._fixed_length() if self._accelerator else None if self._loops else 1

    def compiled(self, pick: Pick) -> Any:
        """`(state, totals, data, count)` to the state and totals `count` steps later."""
        take_steps = self._take_fixed_steps if self._accelerator else self._take_any_steps
        return compiling.jit(
            partial(take_steps, pick),
            self._trainer.experiment.precision,
            donate_argnums=0,
            out_shardings=cluster.sharding(),
        )

    def _fixed_length(self) -> int:
        """The one that loses least to discarded steps and to the calls themselves."""
        steps, (height, width, _) = self._trainer.steps_per_epoch, self._trainer.image_shape
        pixels = self._trainer.batch_size * height * width // len(devices.target().devices) + 1
        most = min(
            PIXELS_PER_CALL // pixels, steps // 2, steps if self._loops else MOST_UNROLLED_STEPS
        )
        return min(
            range(1, max(1, most) + 1),
            key=lambda length: math.ceil(steps / length) * (length * pixels + PIXELS_OF_OVERHEAD),
        )

    def _take_any_steps(
        self, pick: Pick, state: TrainState, totals: Totals, data: Data, count: int
    ) -> Carry:
        def one_step(_: int, carry: Carry) -> Carry:
            with_norm = carry[0].step % len(data.order) % STEPS_PER_NORM == 0
            return self._take_step(pick, *carry, data, with_norm)[0]

        if not self._loops:
            return one_step(0, (state, totals))
        return jax.lax.fori_loop(0, count, one_step, (state, totals))

    def _take_fixed_steps(
        self, pick: Pick, state: TrainState, totals: Totals, data: Data, count: int
    ) -> Carry:
        length = self.length or 1
        dtype = routes.activation_dtype(self._trainer.experiment.precision)

        def one_step(slot: int, before: tuple[Carry, Any]) -> tuple[Carry, Any]:
            after, gradients = self._take_step(pick, *before[0], data, np.False_)
            kept = jax.tree.map(partial(jnp.where, slot >= length - count), after, before[0])
            return kept, optax.tree.cast(gradients, dtype)  # as they were computed

        # A `cond` would become a select or a wait, so the last step's norm is taken after the loop.
        start = (state, totals), optax.tree.zeros_like(state.params, dtype)
        unroll = length == 1 or not self._loops
        (state, totals), gradients = jax.lax.fori_loop(0, length, one_step, start, unroll=unroll)
        sample = norm(optax.tree.cast(gradients, jnp.float32)) * self._norm_weight(state.step)
        sums = totals.sums | {"gradient_norm": totals.sums["gradient_norm"] + sample}
        return state, totals._replace(sums=sums)

    def _norm_weight(self, step: Array) -> Array:
        """An epoch's weights add up to the CPU's count of norms. A short last batch weighs less."""
        trainer, steps = self._trainer, self._trainer.steps_per_epoch
        filled = trainer.images_per_epoch / trainer.batch_size - (steps - 1)
        total = math.ceil(steps / (self.length or 1)) - 1 + filled
        return jnp.where(step % steps == 0, filled, 1) * (self.norms_per_epoch / total)

    def _take_step(
        self, pick: Pick, state: TrainState, totals: Totals, data: Data, with_norm: Any
    ) -> tuple[Carry, Any]:
        batch = _batch_at(state.step, data, pick, self._trainer)
        state, sums = self._step(state, batch, with_norm, with_gradients=self._accelerator)
        gradients = sums.pop("gradients", None)
        fails_now = (totals.failed_step == 0) & ~jnp.isfinite(sums["loss"])
        failed_step = jnp.where(fails_now, state.step, totals.failed_step)
        return (state, Totals(jax.tree.map(jnp.add, totals.sums, sums), failed_step)), gradients


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)


def _batch_at(step: Array, data: Data, pick: Pick, trainer: Trainer) -> Batch:
    steps_per_epoch, batch_size = data.order.shape
    epoch, position = jnp.divmod(step, steps_per_epoch)
    indices = cluster.shard_batch(data.order[position])
    is_new = position * batch_size + jnp.arange(batch_size) < trainer.images_per_epoch
    pixels = cluster.shard_batch(pick(data.images, position, indices))
    batch = make_batch(pixels, data.labels[indices], trainer.num_classes)
    return batch.replace(weights=is_new.astype(jnp.float32), indices=indices, epoch=epoch)
