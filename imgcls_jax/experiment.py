"""What a script declares."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import flax.linen as nn
import numpy as np
import optax
from tyro.conf import Suppress

from imgcls_jax.batch import Augmentation, PerExample
from imgcls_jax.data.leave_out import listed_images
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.data.record import read_record
from imgcls_jax.data.splitting import Splits, split
from imgcls_jax.errors import UserError
from imgcls_jax.optimizers import Optimizer
from imgcls_jax.options import TTA, Precision, ReadOptions, check_image_size
from imgcls_jax.schedules import constant

Initialise = Callable[[dict[str, Any], np.ndarray], dict[str, Any]]
Finalize = Callable[[nn.Module, dict[str, Any]], tuple[nn.Module, dict[str, Any]]]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """What to train, on what, and how. Only `data` and `model` have no default.

    Plain values are also flags. Those marked `Suppress` are set in the script alone.
    """

    # The images
    data: str
    """A tfds name, fashion_mnist_sample, a folder of class folders, a CSV, an .npz or TFRecords."""
    image_size: int | None = None
    """Stretch images to this many pixels a side. None: their own size if they share one, or 64."""
    train_size: int | None = None
    """Train on a stratified subset of this many images."""
    validation: float = 0.1
    """The fraction of training data held out. 0 trains on all and scores the last epoch."""
    fold: Suppress[tuple[int, int] | None] = None
    """`(i, k)`: in place of `validation`, hold out part i of k, counted from 0."""
    leave_out: str | None = None
    """A CSV of images not to train on, as imgcls audit writes."""
    learns_from: tuple[str, ...] = ()
    """Runs, such as a teacher, whose training images must not validate or test this one."""
    reading: ReadOptions = field(default_factory=ReadOptions)
    augment: Suppress[Augmentation | None] = None
    """`(key, batch)` to a batch."""

    # The model
    model: Suppress[Callable[..., nn.Module]]
    """Called with `num_classes=`. The module takes `(images, *, train)` and returns logits."""
    pixel_range: Suppress[tuple[float, float]] = (0, 1)
    """What the model sees for black and for white."""
    initialise: Suppress[Initialise | None] = None
    """`(variables, some training images)` to the variables that training starts from."""
    frozen: Suppress[tuple[str, ...]] = ()
    """Patterns, such as "Conv_0/*", for the parameters that are not trained."""
    finalize: Suppress[Finalize | None] = None
    """Folds or merges `(model, variables)`. Its output is what is saved, counted and scored."""

    # The steps
    loss: Suppress[PerExample] = optax.softmax_cross_entropy
    """`(logits, one-hot labels)` to a value for each image."""
    optimizer: Suppress[Optimizer] = optax.adam
    """A schedule to an optax transformation."""
    schedule: Suppress[Callable[[float, int], optax.Schedule]] = constant
    """`(peak_rate, total_steps)` to an optax schedule."""
    learning_rate: float = 1e-3
    """The peak of the schedule."""
    epochs: int = 10
    """Passes over the training images."""
    batch_size: int = 32
    """Images in each step."""
    accumulate: int = 1
    """Compute each batch's gradient in this many slices, one after another, to save memory."""
    precision: Precision = "auto"
    """Of training arithmetic; weights stay float32. auto: bfloat16 where the hardware has it.

    On a recent NVIDIA GPU, float32 means TensorFloat-32."""
    seed: int = 0
    """Decides the weights, the validation images, the order, dropout and augmentation."""

    # What is measured and kept
    metrics: Suppress[Mapping[str, PerExample]] = field(default_factory=dict)
    """More columns for metrics.csv, each a function like `loss`."""
    keep_best: Literal["loss", "accuracy"] = "loss"
    """The validation figure that chooses the checkpoint to score."""
    patience: int | None = None
    """Stop after this many epochs without a better checkpoint. None: never stop early."""
    tta: TTA = "off"
    """Also report the test accuracy of the mean over these views of each image."""
    checkpoint_minutes: float = 10
    """Within a long epoch, also save this often."""
    comment: str = ""
    """A note to keep with the run."""
    on_epoch: Suppress[Callable[[Path, dict[str, float]], None] | None] = None
    """Called with the run's folder and each new row of metrics.csv."""

    def load_splits(self) -> Splits:
        """The training, validation and test images of a run of this experiment."""
        return split(
            load_dataset(self.data, self.reading, self.image_size),
            validation=self.validation,
            train_size=self.train_size,
            seed=self.seed,
            skip_bad=self.reading.skip_bad,
            fold=self.fold,
            leave_out=self.left_out(),
            earlier_runs={str(run): read_record(run) for run in self.earlier_runs()},
        )

    def left_out(self) -> frozenset[str]:
        """The ids that `leave_out` lists."""
        return listed_images(self.leave_out) if self.leave_out else frozenset()

    def earlier_runs(self) -> set[Path]:
        """The folders in `learns_from`, and that of `partial(start_from, run=...)`."""
        start = partial(self.initialise or dict)
        is_start = getattr(start.func, "__name__", "") == "start_from" and "run" in start.keywords
        runs = *self.learns_from, *([start.keywords["run"]] if is_start else [])
        for run in (folders := {Path(run).expanduser() for run in runs}):
            if not run.is_dir():
                raise UserError(f"{run} is not a run folder. Give one like runs/NAME/TIME.")
        return folders

    def check(self) -> None:
        check_image_size(self.image_size)
        fold, folds = self.fold or (0, 2)
        rules = {
            "epochs": (self.epochs >= 1, "at least 1"),
            "batch_size": (self.batch_size >= 1, "at least 1"),
            "accumulate": (
                self.accumulate >= 1 and self.batch_size % self.accumulate == 0,
                f"a divisor of the batch size, {self.batch_size}",
            ),
            "checkpoint_minutes": (self.checkpoint_minutes >= 0, "at least 0"),
            "learning_rate": (0 < self.learning_rate < math.inf, "above 0"),
            "seed": (0 <= self.seed < 2**32, "from 0 to 4294967295"),
            "train_size": (self.train_size is None or self.train_size >= 1, "at least 1"),
            "validation": (0 <= self.validation < 1, "a fraction from 0 up to, but not, 1"),
            "fold": (folds >= 2 and 0 <= fold < folds, "(i, k), with i < k"),
            "keep_best": (self.keep_best in ("loss", "accuracy"), "loss or accuracy"),
            "patience": (self.patience is None or self.patience >= 1, "at least 1"),
            "tta": (self.tta in get_args(TTA), "off, flip or flip_and_shift"),
            "precision": (self.precision in get_args(Precision), "auto, float32 or bfloat16"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                flag = name.replace("_", "-")
                raise UserError(f"--{flag} must be {wanted}, not {getattr(self, name)}.")
        if isinstance(self.learns_from, str | Path):
            raise UserError(f"Give learns_from as a tuple of folders: ({self.learns_from!r},).")
        if isinstance(self.frozen, str):
            raise UserError(f"Give frozen as a tuple of patterns: ({self.frozen!r},).")
        if isinstance(self.model, nn.Module):
            raise UserError("Give model as a class or a partial of one, without num_classes.")
        if not callable(self.optimizer):
            raise UserError("Give optimizer as a function of the schedule, such as optax.adam.")
        _check_schedule(self.schedule)
        if self.loss is optax.softmax_cross_entropy_with_integer_labels:
            raise UserError("A loss gets one-hot labels. Use optax.softmax_cross_entropy.")
        if taken := {"loss", "accuracy", "images", "gradient_norm"} & set(self.metrics):
            raise UserError(f"The metric {taken.pop()} is built in. Give yours another name.")


def _check_schedule(schedule: Callable[..., Any]) -> None:
    try:
        first, second = [*inspect.signature(schedule).bind(1.0, 1).arguments, ""][:2]
    except TypeError:
        raise UserError(
            "Give schedule as a function of (peak_rate, total_steps), such as "
            "optax.cosine_decay_schedule, without calling it."
        ) from None
    # Several of optax's take two numbers that mean something else, and would train without a word.
    if first.endswith("_steps") or second.endswith("_value"):
        raise UserError(
            f"A schedule is called with (peak_rate, total_steps), but this one takes ({first}, "
            f"{second}). Wrap it: lambda peak_rate, total_steps: ..."
        )
