"""An experiment: the data, the model and every setting of training, in one frozen dataclass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import flax.linen as nn
import numpy as np
import optax
from tyro.conf import Suppress

from imgcls_jax import samplers, schedules
from imgcls_jax.data.batch import Augmentation, PerExample
from imgcls_jax.data.leave_out import listed_images
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.data.record import read_record
from imgcls_jax.data.splitting import Splits, split
from imgcls_jax.errors import UserError
from imgcls_jax.metrics import SetMetric
from imgcls_jax.models.named import source_of
from imgcls_jax.optimizers import Optimizer
from imgcls_jax.options import TTA, Fit, MethodsAsSettings, Precision, ReadOptions

Initialise = Callable[[dict[str, Any], np.ndarray], dict[str, Any]]
Finalize = Callable[[nn.Module, dict[str, Any]], tuple[nn.Module, dict[str, Any]]]


@dataclass(frozen=True, kw_only=True)
class Experiment(MethodsAsSettings):
    """What to train, on what, and how. Only `data` and `model` have no default.

    Plain values are also command-line flags. Those marked `Suppress` are set in the script alone.
    A subclass can add flags, and can give any function as a method that reads them.

    Example:
        run(Experiment(data="mnist", model=models.MLP, epochs=5))
    """

    # The images
    data: str
    """A tfds name, fashion_mnist_sample, a folder, table, archive, Parquet, arrays or TFRecords."""
    image_size: int | None = None
    """Pixels a side. None: a pretrained network's own, or else the images' if all agree, or 64."""
    image_height: int | None = None
    """In place of `image_size`, for images that are not square."""
    image_width: int | None = None
    """Likewise."""
    fit: Fit | None = None
    """How an image of another shape gets this one. None: as in pretraining, or else stretch."""
    train_size: int | None = None
    """Train on a stratified subset of this many images."""
    validation: float = 0.1
    """The fraction of training data held out. 0 trains on all and scores the last epoch."""
    fold: Suppress[tuple[int, int] | None] = None
    """`(i, k)`: in place of `validation`, hold out part i of k, counted from 0."""
    leave_out: str | None = None
    """A CSV of images not to train on, as imgcls audit writes."""
    learns_from: tuple[str, ...] = ()
    """Runs, such as a teacher, whose training images are kept out of validation and testing."""
    reading: ReadOptions = field(default_factory=ReadOptions)
    sampler: Suppress[samplers.Sampler] = samplers.shuffled
    """A function `(random generator, labels, epoch) -> indices` of that epoch's images."""
    augment: Suppress[Augmentation | None] = None
    """Data augmentation: a function `(key, batch) -> batch`."""

    # The model
    model: Suppress[Callable[..., nn.Module]]
    """Called with `num_classes=`. The module takes `(images, *, train)` and returns logits."""
    pixel_range: Suppress[tuple[float, float]] = (0, 1)
    """Pixels are rescaled to this (min, max) before the model sees them."""
    initialise: Suppress[Initialise | None] = None
    """A function `(variables, some training images) -> variables` for the starting weights."""
    frozen: Suppress[tuple[str, ...]] = ()
    """Patterns, such as "Conv_0/*", for the parameters that are not trained."""
    finalize: Suppress[Finalize | None] = None
    """Converts `(model, variables)` for inference and scoring, as by folding BatchNorm."""

    # The training step
    loss: Suppress[PerExample] = optax.softmax_cross_entropy
    """A function `(logits, one-hot labels) -> loss of each image`. Validation uses it too."""
    objective: Suppress[Callable[..., tuple] | None] = None
    """Replaces `loss` in training: `(forward, batch, context) -> (losses, logits, extra)`."""
    init_extra: Suppress[Callable[[Any, np.ndarray, int], Any] | None] = None
    """Makes the objective's own state: `(params, training labels, num_classes) -> extra`."""
    optimizer: Suppress[Optimizer] = optax.adam
    """A function `learning-rate schedule -> optax transformation`."""
    schedule: Suppress[Callable[[float, int], optax.Schedule]] = schedules.constant
    """A function `(peak_rate, total_steps) -> optax schedule`."""
    learning_rate: float = 1e-3
    """The peak of the schedule."""
    epochs: int = 10
    """Passes over the training images."""
    batch_size: int = 32
    """Images in each step."""
    accumulate: int = 1
    """Gradient accumulation: take each batch in this many micro-batches, to save memory."""
    precision: Precision = "auto"
    """Of training arithmetic; weights stay float32. auto: bfloat16 where the hardware has it.

    int8 rounds a CPU's wide convolutions, and int8_if_faster does so only where the CPU gains. On
    a recent NVIDIA GPU, float32 means TensorFloat-32."""
    seed: int = 0
    """Decides the weights, the validation images, the order, dropout and augmentation."""

    # What is measured and kept
    metrics: Suppress[Mapping[str, PerExample]] = field(default_factory=dict)
    """More columns for metrics.csv, each a function like `loss`."""
    validation_metrics: Suppress[Mapping[str, SetMetric]] = field(default_factory=dict)
    """Metrics of the whole validation set: functions `(logits, integer labels) -> float`."""
    keep_best: str = "loss"
    """What chooses the checkpoint to score: the validation loss, accuracy, or a metric's name."""
    keep_best_mode: Literal["auto", "min", "max"] = "auto"
    """Which way is better. auto: the way in which right predictions move that metric."""
    patience: int | None = None
    """Early stopping: stop after this many epochs without a better checkpoint. None: never."""
    tta: TTA = "off"
    """Also report the test accuracy with this test-time augmentation."""
    checkpoint_minutes: float = 10
    """Within a long epoch, also save this often."""
    comment: str = ""
    """A note to keep with the run."""
    on_epoch: Suppress[Callable[[Path, dict[str, float]], None] | None] = None
    """Called with the run's folder and each new row of metrics.csv."""

    def load_splits(self) -> Splits:
        """Read the data, and split it as a run of this experiment does.

        Returns:
            `train`, `validation` and `test`, each with `images()`, `labels` and `class_names`.
        """
        return split(
            load_dataset(self.data, self.reading, *self.resizing()),
            validation=self.validation,
            train_size=self.train_size,
            seed=self.seed,
            skip_bad=self.reading.skip_bad,
            fold=self.fold,
            leave_out=self.left_out(),
            earlier_runs={str(run): read_record(run) for run in self.earlier_runs()},
        )

    def resizing(self) -> tuple[tuple[int, int] | None, Fit]:
        """The images' height and width, or None if the data decides them, and their `fit`."""
        source = source_of(self.model)
        sides, fit = source.resizing() if source else ((0, 0), None)
        height = self.image_height or self.image_size or sides[0]
        width = self.image_width or self.image_size or sides[1]
        if bool(height) != bool(width):
            raise UserError("Give both --image-height and --image-width.")
        return (height, width) if height else None, self.fit or fit or "stretch"

    def left_out(self) -> frozenset[str]:
        """The ids that `leave_out` lists."""
        return listed_images(self.leave_out) if self.leave_out else frozenset()

    def earlier_runs(self) -> set[Path]:
        """The folders in `learns_from`, and that of `partial(start_from, run=...)`."""
        runs, start = list(self.learns_from), self.initialise
        if isinstance(start, partial) and getattr(start.func, "__name__", "") == "start_from":
            runs += [start.keywords["run"]] if "run" in start.keywords else []
        for run in (folders := {Path(run).expanduser() for run in runs}):
            if not run.is_dir():
                raise UserError(f"{run} is not a run folder. Give one like runs/NAME/TIME.")
        return folders
