"""An experiment made ready for one training set."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Int

from imgcls_jax import cluster
from imgcls_jax.batch import Batch, make_batch, rescale
from imgcls_jax.data.dataset import Images, Read, reader
from imgcls_jax.errors import UserError
from imgcls_jax.experiment import Experiment
from imgcls_jax.training.loader import Order
from imgcls_jax.training.state import TrainState, create_state
from imgcls_jax.training.step import TrainStep, make_train_step

SAMPLE_PIXELS = 2**20  # how much of the training set `initialise` sees


@dataclass(frozen=True)
class Trainer:
    experiment: Experiment
    model: nn.Module
    schedule: optax.Schedule
    optimizer: optax.GradientTransformation
    read: Read
    labels: Int[np.ndarray, " n"]
    num_classes: int
    batch_size: int
    steps_per_epoch: int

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
            loss=self.experiment.loss,
            metrics=self.experiment.metrics,
            augment=self.experiment.augment,
            pixel_range=self.experiment.pixel_range,
            precision=self.experiment.precision,
            accumulate=self.experiment.accumulate,
        )

    def initial_state(self, *, only_shapes_matter: bool = False) -> TrainState:
        wanted = self.experiment.initialise and not only_shapes_matter
        state = create_state(
            self.model,
            self.optimizer,
            self.image_shape,
            self.experiment.seed,
            initialise=self.initialised if wanted else None,
            frozen=self.experiment.frozen,
        )
        return cluster.replicate(state)

    def check_batch_norm(self) -> None:
        """One value has no spread, so such a layer would give its bias whatever the image."""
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
        sample = jnp.asarray(self.read(self.order(0).ravel()[:count]))
        pixels = rescale(sample / 255, self.experiment.pixel_range)
        return self.experiment.initialise(variables, np.asarray(pixels))

    def order(self, epoch: int) -> Order:
        """The images of each step. The last batch is filled up from the start of the epoch."""
        random = np.random.default_rng([self.experiment.seed, epoch])
        shuffled = random.permutation(len(self.labels)).astype(np.int32)
        return np.resize(shuffled, (self.steps_per_epoch, self.batch_size))


def make_trainer(
    experiment: Experiment, images: Images, labels: Int[np.ndarray, " n"], num_classes: int
) -> Trainer:
    everything = math.ceil(len(labels) / experiment.accumulate) * experiment.accumulate
    batch_size = min(experiment.batch_size, everything)
    steps_per_epoch = math.ceil(len(labels) / batch_size)
    schedule = experiment.schedule(experiment.learning_rate, steps_per_epoch * experiment.epochs)
    return Trainer(
        experiment=experiment,
        model=experiment.model(num_classes=num_classes),
        schedule=schedule,
        optimizer=experiment.optimizer(schedule),
        read=reader(images),
        labels=labels,
        num_classes=num_classes,
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
    )
