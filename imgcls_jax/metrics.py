"""Metrics of a whole set of images, for an experiment's `validation_metrics`."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

Logits = Float[np.ndarray, "n classes"]
Labels = Int[np.ndarray, " n"]
SetMetric = Callable[[Logits, Labels], float]


def macro_f1(logits: Logits, labels: Labels) -> float:
    """The mean F1 score of the classes that are present or predicted, as in scikit-learn.

    Args:
        logits: The model's output for each image.
        labels: The true class of each image.

    Returns:
        A value from 0 to 1. Higher is better.
    """
    right, true, predicted = _counts(logits, labels)
    seen = true + predicted > 0
    return float(np.mean(2 * right[seen] / (true + predicted)[seen]))


def balanced_accuracy(logits: Logits, labels: Labels) -> float:
    """The mean recall of the classes that are present, so that a rare class counts as much as any.

    Args:
        logits, labels: As for `macro_f1`.

    Returns:
        A value from 0 to 1. Higher is better.
    """
    right, true, _ = _counts(logits, labels)
    return float(np.mean(right[true > 0] / true[true > 0]))


def _counts(logits: Logits, labels: Labels) -> list[np.ndarray]:
    """For each class: the right predictions, the images, and all predictions."""
    predictions = logits.argmax(1)
    lists = labels[predictions == labels], labels, predictions
    return [np.bincount(classes, minlength=logits.shape[1]) for classes in lists]
