"""Mistakes in an experiment's settings, found before any data is read."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import flax.linen as nn
import optax

from imgcls_jax.errors import UserError
from imgcls_jax.experiment import Experiment
from imgcls_jax.models.named import source_of
from imgcls_jax.options import TTA, Fit, Precision, check_image_size


def check_experiment(experiment: Experiment) -> None:
    if (kind := type(experiment)).__annotations__ and "__dataclass_fields__" not in vars(kind):
        raise UserError(f"Put @dataclass(frozen=True, kw_only=True) above class {kind.__name__}.")
    for name in ("size", "height", "width"):
        check_image_size(getattr(experiment, f"image_{name}"), f"--image-{name}")
    fold, folds = experiment.fold or (0, 2)
    criteria = "loss", "accuracy", *experiment.metrics, *experiment.validation_metrics
    rules = {
        "epochs": (experiment.epochs >= 1, "at least 1"),
        "batch_size": (experiment.batch_size >= 1, "at least 1"),
        "accumulate": (
            experiment.accumulate >= 1 and experiment.batch_size % experiment.accumulate == 0,
            f"a divisor of the batch size, {experiment.batch_size}",
        ),
        "checkpoint_minutes": (experiment.checkpoint_minutes >= 0, "at least 0"),
        "learning_rate": (0 < experiment.learning_rate < math.inf, "above 0"),
        "seed": (0 <= experiment.seed < 2**32, "from 0 to 4294967295"),
        "train_size": (experiment.train_size is None or experiment.train_size >= 1, "at least 1"),
        "validation": (0 <= experiment.validation < 1, "a fraction from 0 up to, but not, 1"),
        "fold": (folds >= 2 and 0 <= fold < folds, "(i, k), with i < k"),
        "keep_best": _one_of(experiment.keep_best, criteria),
        "keep_best_mode": _one_of(experiment.keep_best_mode, ("auto", "min", "max")),
        "patience": (experiment.patience is None or experiment.patience >= 1, "at least 1"),
        "fit": _one_of(experiment.fit or "stretch", get_args(Fit)),
        "tta": _one_of(experiment.tta, get_args(TTA)),
        "precision": _one_of(experiment.precision, get_args(Precision)),
        "comment": (isinstance(experiment.comment, str), "text"),
    }
    for name, (holds, wanted) in rules.items():
        if not holds:
            flag = name.replace("_", "-")
            raise UserError(f"--{flag} must be {wanted}, not {getattr(experiment, name)}.")
    if experiment.patience and not experiment.validation and not experiment.fold:
        raise UserError("--patience needs validation images. Add --validation 0.1.")
    if isinstance(experiment.learns_from, str | Path):
        raise UserError(f"Give learns_from as a tuple of folders: ({experiment.learns_from!r},).")
    if isinstance(experiment.frozen, str):
        raise UserError(f"Give frozen as a tuple of patterns: ({experiment.frozen!r},).")
    if isinstance(experiment.model, nn.Module):
        raise UserError("Give model as a class or a partial of one, without num_classes.")
    if source_of(experiment.model) and tuple(experiment.pixel_range) != (0, 1):
        raise UserError("A pretrained network normalises its own pixels. Remove pixel_range.")
    if not callable(experiment.optimizer):
        raise UserError("Give optimizer as a function of the schedule, such as optax.adam.")
    _check_schedule(experiment.schedule)
    if experiment.loss is optax.softmax_cross_entropy_with_integer_labels:
        raise UserError("A loss gets one-hot labels. Use optax.softmax_cross_entropy.")
    names = *criteria, "images", "gradients", "gradient_norm"
    if taken := [name for name in names if names.count(name) > 1]:
        raise UserError(f"There is already a metric called {taken[0]}. Give yours another name.")
    if experiment.init_extra and not experiment.objective:
        raise UserError("init_extra makes the state of an objective. Give objective too.")


def _one_of(value: str, choices: tuple[str, ...]) -> tuple[bool, str]:
    return value in choices, " or ".join(choices)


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
