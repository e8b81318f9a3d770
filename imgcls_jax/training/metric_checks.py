"""What a user's metric says of made-up logits: whether it works, and which way is better.

The labels are the real ones, since a metric may hold an array that is as long, such as groups.
"""

import jax
import numpy as np

from imgcls_jax.errors import UserError
from imgcls_jax.experiment import Experiment


def lower_is_better(experiment: Experiment, labels: np.ndarray, num_classes: int) -> bool:
    """For the metric that `keep_best` names. Right predictions are better than wrong ones."""
    name = experiment.keep_best
    if experiment.keep_best_mode != "auto":
        return experiment.keep_best_mode == "min"
    if name in ("loss", "accuracy") or not len(labels):
        return name == "loss"
    right, wrong = (_value(experiment, name, labels, num_classes, margin) for margin in (12, -12))
    if not abs(right - wrong) > 1e-6 * abs(right):  # also if either is NaN
        raise UserError(
            f"{name} is {right:.4g} for right predictions and {wrong:.4g} for wrong ones, so it "
            "is not clear which way is better. Add --keep-best-mode min or max."
        )
    return right < wrong


def digest_of_metrics(experiment: Experiment, labels: np.ndarray, num_classes: int) -> str:
    """These run outside the compiled step, so an edit to one is known only by its values."""
    names = experiment.validation_metrics if len(labels) else ()
    return ", ".join(f"{_value(experiment, x, labels, num_classes, 1):.4g}" for x in names)


def _value(
    experiment: Experiment, name: str, labels: np.ndarray, num_classes: int, margin: float
) -> float:
    logits = np.random.default_rng(0).standard_normal((len(labels), num_classes), np.float32)
    logits[np.arange(len(labels)), labels] += margin
    if name in experiment.metrics:
        pair = jax.device_put(logits), jax.nn.one_hot(labels, num_classes)
        return float(np.mean(experiment.metrics[name](*pair)))
    value = experiment.validation_metrics[name](logits, labels.copy())
    if value is None or np.ndim(value):
        raise UserError(f"The validation metric {name} must return one float.")
    return float(value)
