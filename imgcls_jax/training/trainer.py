"""An experiment made ready for one training set."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Int

from imgcls_jax import losses, samplers
from imgcls_jax.data.batch import Batch, PerExample, make_batch, rescale
from imgcls_jax.data.dataset import Images, Read, reader
from imgcls_jax.errors import UserError
from imgcls_jax.experiment import Experiment
from imgcls_jax.runtime import cluster
from imgcls_jax.training.loader import Order
from imgcls_jax.training.state import TrainState, create_state
from imgcls_jax.training.step import TrainStep, make_train_step

SAMPLE_PIXELS = 2**20  # how much of the training set `initialise` sees


@dataclass(frozen=True)
class Trainer:
    """The model and the optimizer, built for the data's classes and the schedule's length."""

    experiment: Experiment
    model: nn.Module
    loss: PerExample
    schedule: optax.Schedule
    optimizer: optax.GradientTransformation
    read: Read
    labels: Int[np.ndarray, " n"]
    num_classes: int
    batch_size: int
    steps_per_epoch: int
    images_per_epoch: int

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.read(slice(0)).shape[1:]

    def abstract_batch(self) -> Batch:
        """Shapes alone, to trace with."""
        images = jax.ShapeDtypeStruct((self.batch_size, *self.image_shape), np.uint8)
        labels = jax.ShapeDtypeStruct((self.batch_size,), np.int32)
        return jax.eval_shape(partial(make_batch, num_classes=self.num_classes), images, labels)

    def make_step(self) -> TrainStep:
        return make_train_step(
            self.model,
            self.optimizer,
            loss=self.loss,
            objective=self.experiment.objective,
            metrics=self.experiment.metrics,
            augment=self.experiment.augment,
            pixel_range=self.experiment.pixel_range,
            precision=self.experiment.precision,
            accumulate=self.experiment.accumulate,
        )

    def initial_state(self, *, skip_initialise: bool = False) -> TrainState:
        wanted = self.experiment.initialise and not skip_initialise
        state = create_state(
            self.model,
            self.optimizer,
            self.image_shape,
            self.experiment.seed,
            initialise=self.initialised if wanted else None,
            frozen=self.experiment.frozen,
            init_extra=self._initial_extra,
        )
        return cluster.replicate(state)

    def _initial_extra(self, params: Any) -> Any:
        make = self.experiment.init_extra
        return make(params, self.labels.copy(), self.num_classes) if make else None

    def check_batch_norm(self) -> None:
        """One value has no variance, so such a layer would give its bias whatever the image."""
        if self.batch_size > self.experiment.accumulate:
            return

        def check(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
            layer, output = context.module, method(*args, **kwargs)
            if isinstance(layer, nn.BatchNorm) and context.method_name == "__call__":
                is_fixed = any(
                    (layer.use_running_average, kwargs.get("use_running_average"), *args[1:2])
                )
                if not is_fixed and output.size == np.prod(np.take(output.shape, layer.axis)):
                    raise UserError(
                        f"{'/'.join(layer.path)} would see only one value of each feature, from "
                        "which it cannot learn. Make --batch-size at least twice --accumulate."
                    )
            return output

        images = jax.ShapeDtypeStruct((1, *self.image_shape), jnp.float32)
        with nn.intercept_methods(check):
            jax.eval_shape(partial(self.model.init, train=True), jax.random.key(0), images)

    def initialised(self, variables: dict[str, Any]) -> dict[str, Any]:
        """The experiment's `initialise`, given a sample of the training images."""
        assert self.experiment.initialise
        height, width, _ = self.image_shape
        count = min(len(self.labels), math.ceil(SAMPLE_PIXELS / (height * width)))
        order = _sample(replace(self.experiment, sampler=samplers.shuffled), self.labels, epoch=0)
        sample = jnp.asarray(self.read(order[:count]))
        pixels = rescale(sample / 255, self.experiment.pixel_range)
        return self.experiment.initialise(variables, np.asarray(pixels))

    def order(self, epoch: int) -> Order:
        """The images of each step. The last batch is filled up from the start of the epoch."""
        indices = _sample(self.experiment, self.labels, epoch)
        if len(indices) != self.images_per_epoch:
            raise UserError(
                f"The sampler gave {self.images_per_epoch:,} images for epoch 0, but "
                f"{len(indices):,} for epoch {epoch}. The schedule needs epochs of one length, so "
                "repeat some with np.resize."
            )
        return np.resize(indices, (self.steps_per_epoch, self.batch_size))


def _sample(experiment: Experiment, labels: np.ndarray, epoch: int) -> Int[np.ndarray, " images"]:
    random = np.random.default_rng([experiment.seed, epoch])
    indices = np.asarray(experiment.sampler(random, labels.copy(), epoch))
    is_list = indices.ndim == 1 and indices.size and indices.dtype.kind in "iu"
    if not is_list or indices.min() < 0 or indices.max() >= len(labels):
        raise UserError(f"A sampler must give a list of integers from 0 to {len(labels) - 1:,}.")
    return indices.astype(np.int32)


def make_trainer(
    experiment: Experiment, images: Images, labels: Int[np.ndarray, " n"], num_classes: int
) -> Trainer:
    count = len(sampled := _sample(experiment, labels, epoch=0))
    everything = math.ceil(count / experiment.accumulate) * experiment.accumulate
    batch_size = min(experiment.batch_size, everything)
    steps_per_epoch = math.ceil(count / batch_size)
    schedule = experiment.schedule(experiment.learning_rate, steps_per_epoch * experiment.epochs)
    return Trainer(
        experiment=experiment,
        model=experiment.model(num_classes=num_classes),
        # Of the sampled images, so that a balanced sampler's classes are not balanced twice.
        loss=losses.with_counted_classes(experiment.loss, labels[sampled], num_classes),
        schedule=schedule,
        optimizer=experiment.optimizer(schedule),
        read=reader(images),
        labels=labels,
        num_classes=num_classes,
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
        images_per_epoch=count,
    )
