"""The one training loop. It prints and draws nothing."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, UInt8

from imgcls_jax.batch import Batch, make_batch, rescale
from imgcls_jax.errors import UserError
from imgcls_jax.experiment import Experiment
from imgcls_jax.layers import device
from imgcls_jax.training.state import TrainState, create_state
from imgcls_jax.training.step import TrainStep, make_train_step

SECONDS_A_CALL = 0.5  # long enough to hide dispatch, short enough for the progress bar and Ctrl-C
SAMPLE_PIXELS = 2**20  # how much of the training set `initialise` sees
STEPS_A_NORM = 10  # the gradient norm is an average over a sample of steps

Resident = tuple[UInt8[Array, "n h w c"], Int[Array, " n"]]
Order = Int[Array, "steps batch"]


@dataclass(frozen=True)
class Trainer:
    """An experiment made ready for one training set, which stays on the device as uint8."""

    experiment: Experiment
    model: nn.Module
    schedule: optax.Schedule
    optimizer: optax.GradientTransformation
    data: Resident
    num_classes: int
    batch_size: int
    steps_per_epoch: int

    def initial_state(self, *, only_shapes_matter: bool = False) -> TrainState:
        wanted = self.experiment.initialise and not only_shapes_matter
        return create_state(
            self.model,
            self.optimizer,
            self.data[0].shape[1:],
            self.experiment.seed,
            initialise=self._initialise if wanted else None,
            frozen=self.experiment.frozen,
        )

    def _initialise(self, variables: dict[str, Any]) -> dict[str, Any]:
        assert self.experiment.initialise
        images = self.data[0]
        count = min(self.size, -(-SAMPLE_PIXELS // (images.shape[1] * images.shape[2])))
        sample = images[np.ravel(self.order(0))[:count]]
        pixels = rescale(sample / 255, self.experiment.pixel_range)
        return self.experiment.initialise(variables, np.asarray(pixels))

    def order(self, epoch: int) -> Order:
        """The images of each step. The last batch is filled up from the start of the epoch."""
        shuffled = np.random.default_rng([self.experiment.seed, epoch]).permutation(self.size)
        order = np.resize(shuffled, (self.steps_per_epoch, self.batch_size))
        return jax.device_put(order.astype(np.int32))

    @property
    def size(self) -> int:
        return len(self.data[1])


def make_trainer(
    experiment: Experiment,
    images: UInt8[np.ndarray, "n h w c"],
    labels: Int[np.ndarray, " n"],
    num_classes: int,
) -> Trainer:
    batch_size = min(experiment.batch_size, len(images))
    steps_per_epoch = -(-len(images) // batch_size)
    schedule = experiment.schedule(experiment.learning_rate, steps_per_epoch * experiment.epochs)
    return Trainer(
        experiment=experiment,
        model=experiment.model(num_classes=num_classes),
        schedule=schedule,
        optimizer=experiment.optimizer(schedule),
        data=jax.device_put((images, labels)),
        num_classes=num_classes,
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
    )


class Loop:
    """Runs a trainer's steps, as many to a compiled call as keep their speed that way."""

    def __init__(self, trainer: Trainer, state: TrainState) -> None:
        self.trainer = trainer
        experiment = trainer.experiment
        step = make_train_step(
            trainer.model,
            trainer.optimizer,
            loss=experiment.loss,
            metrics=experiment.metrics,
            augment=experiment.augment,
            pixel_range=experiment.pixel_range,
            precision=experiment.precision,
        )
        batch_at = partial(_batch_at, num_classes=trainer.num_classes)
        batch = jax.eval_shape(batch_at, state.step, trainer.data, trainer.order(0))
        with jax.disable_jit(False):
            traced = step.trace(state, batch, np.True_)  # type: ignore[attr-defined]
        self._no_totals = dict.fromkeys(traced.out_info[1], np.float32(0)), np.int32(0)
        self._on_device = device.can_loop_on_device(traced.jaxpr)
        self._steps_a_call = 1
        self._advance = jax.jit(
            partial(_advance, step, batch_at, self._on_device),
            donate_argnums=0,
            compiler_options=device.compiler_options(),
        )

    def run_epoch(
        self, state: TrainState, on_progress: Callable[[int], None] = lambda steps_done: None
    ) -> tuple[TrainState, dict[str, float]]:
        """Train to the end of the epoch. Returns the new state, and means over the epoch."""
        step = int(state.step)
        epoch = step // self.trainer.steps_per_epoch
        end = (epoch + 1) * self.trainer.steps_per_epoch
        order, totals = self.trainer.order(epoch), jax.device_put(self._no_totals)
        count = 0
        while step < end:
            started, previous, previous_count = time.perf_counter(), totals, count
            count = min(self._steps_a_call, end - step)
            state, totals = self._advance(state, totals, self.trainer.data, order, count)
            # Wait only for the call before this one, so that the device always has work queued.
            _check_finite(previous)
            if self._on_device and previous_count:
                fitting = SECONDS_A_CALL * previous_count / (time.perf_counter() - started)
                self._steps_a_call = max(1, int(min(fitting, 4 * self._steps_a_call, end)))
            on_progress(step)
            step += count
        _check_finite(totals)
        on_progress(step)
        sums = jax.device_get(totals[0])
        images, norms = sums.pop("images"), sums.pop("gradient_norm")
        means = {name: float(total) / float(images) for name, total in sums.items()}
        return state, means | {"gradient_norm": float(norms) / -(-len(order) // STEPS_A_NORM)}


def _batch_at(step: Array, data: Resident, order: Order, num_classes: int) -> Batch:
    images, labels = data
    steps_per_epoch, batch_size = order.shape
    epoch, position = jnp.divmod(step, steps_per_epoch)
    indices = order[position]
    is_new = position * batch_size + jnp.arange(batch_size) < len(labels)
    batch = make_batch(images[indices], labels[indices], num_classes)
    return batch.replace(weights=is_new.astype(jnp.float32), indices=indices, epoch=epoch)


def _advance(
    step: TrainStep,
    batch_at: Callable[..., Batch],
    on_device: bool,
    state: TrainState,
    totals: tuple,
    data: Resident,
    order: Order,
    count: int,
) -> tuple[TrainState, tuple]:
    def one_step(_: int, carry: tuple[TrainState, tuple]) -> tuple[TrainState, tuple]:
        state, (sums, failed_step) = carry
        with_norm = state.step % len(order) % STEPS_A_NORM == 0
        state, more = step(state, batch_at(state.step, data, order), with_norm)
        fails_now = (failed_step == 0) & ~jnp.isfinite(more["loss"])
        failed_step = jnp.where(fails_now, state.step, failed_step)
        return state, (jax.tree.map(jnp.add, sums, more), failed_step)

    if not on_device:
        return one_step(0, (state, totals))
    # With a traced count, the bits do not depend on how an epoch is cut into calls.
    return jax.lax.fori_loop(0, count, one_step, (state, totals))


def _check_finite(totals: tuple) -> None:
    if failed_step := int(totals[1]):
        raise UserError(
            f"The loss stopped being finite at step {failed_step}. Try a lower --learning-rate."
        )
