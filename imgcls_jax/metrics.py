"""Metrics of a whole set of images, for an experiment's `validation_metrics`.

A run reports all of them for its test images, in result.json.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import log_softmax, softmax

__all__ = ["auc", "balanced_accuracy", "ece", "macro_f1", "top_k_accuracy"]

CALIBRATION_BINS = 15

Logits = Float[np.ndarray, "n classes"]
Labels = Int[np.ndarray, " n"]
SetMetric = Callable[[Logits, Labels], float]


def macro_f1(logits: Logits | Labels, labels: Labels) -> float:
    """The mean F1 score of the classes that are present or predicted, as in scikit-learn.

    Args:
        logits: The model's output for each image, or the predicted classes.
        labels: The true class of each image.

    Returns:
        A value from 0 to 1. Higher is better.
    """
    right, true, predicted = class_counts(logits, labels)
    seen = true + predicted > 0
    return float(np.mean(2 * right[seen] / (true + predicted)[seen]))


def balanced_accuracy(logits: Logits | Labels, labels: Labels) -> float:
    """The mean recall of the classes that are present, so that a rare class counts as much as any.

    Args:
        logits, labels: As for `macro_f1`.

    Returns:
        A value from 0 to 1. Higher is better.
    """
    right, true, _ = class_counts(logits, labels)
    return float(np.mean(right[true > 0] / true[true > 0]))


def top_k_accuracy(logits: Logits, labels: Labels, k: int = 5) -> float:
    """The share of images whose class is among the `k` likeliest. A tie goes to the first class.

    Args:
        logits, labels: The model's output and the true class, for each image.
        k: How many classes count.

    Returns:
        A value from 0 to 1. Higher is better.
    """
    return float(np.mean(label_ranks(logits, labels) < k))


def auc(logits: Logits, labels: Labels) -> float:
    """The area under the ROC curve of each class against the rest, averaged over those present.

    Args:
        logits, labels: The model's output and the true class, for each image.

    Returns:
        A value from 0 to 1, where chance is 0.5. It is NaN if only one class is present.
    """
    own = log_softmax(logits.astype(float), 1)[np.arange(len(labels)), labels]
    return float(auc_shares(own, labels)(logits, labels).sum())


def ece(logits: Logits, labels: Labels) -> float:
    """The expected calibration error, in 15 equal bins (Guo et al., 2017, arXiv:1706.04599).

    Args:
        logits, labels: The model's output and the true class, for each image.

    Returns:
        The mean gap between confidence and accuracy, from 0 to 1. Lower is better.
    """
    return calibration_error(softmax(logits.astype(float), 1).max(1), logits.argmax(1) == labels)


# The parts below also serve `evaluate`, which never holds all the logits of a large test set.


def class_counts(logits: Logits | Labels, labels: Labels, classes: int = 0) -> list[np.ndarray]:
    """For each class: the right predictions, the images, and all predictions."""
    predictions = logits.argmax(1) if logits.ndim == 2 else logits
    classes = max(classes, labels.max() + 1, predictions.max() + 1)
    lists = labels[predictions == labels], labels, predictions
    return [np.bincount(values, minlength=classes) for values in lists]


def label_ranks(logits: Logits, labels: Labels) -> Int[np.ndarray, " n"]:
    """How many classes come before the true one. It is 0 where `argmax` is right."""
    own = np.take_along_axis(logits, labels[:, None], 1)
    is_earlier = np.arange(logits.shape[1]) < labels[:, None]
    return np.sum((logits > own) | ((logits == own) & is_earlier), axis=1)


def calibration_bins(confidences: np.ndarray, is_right: Bool[np.ndarray, " n"]) -> list[np.ndarray]:
    """For each bin: its images, the sum of their confidences, and how many of them are right."""
    bins = np.ceil(confidences * CALIBRATION_BINS).astype(int).clip(1, CALIBRATION_BINS) - 1
    return [np.bincount(bins, x, CALIBRATION_BINS) for x in (None, confidences, is_right)]


def calibration_error(confidences: np.ndarray, is_right: Bool[np.ndarray, " n"]) -> float:
    _, expected, right = calibration_bins(confidences, is_right)
    return float(np.abs(expected - right).sum() / len(confidences))


def auc_shares(own: Float[np.ndarray, " n"], all_labels: Labels) -> Callable[..., np.ndarray]:
    """A function from some images' logits and labels to their shares of the macro AUC.

    `own` is every image's log-probability of its true class. A class's AUC is the share of pairs,
    of one of its images and another, in which its own has the higher probability. Ties count half.
    """
    order = np.lexsort((own, all_labels))
    classes, starts = np.unique(all_labels[order], return_index=True)
    positives = dict(zip(classes, np.split(own[order], starts[1:]), strict=True))

    def shares(logits: Logits, labels: Labels) -> np.ndarray:
        if len(classes) < 2:
            return np.full(len(labels), np.nan)
        scores, total = log_softmax(logits.astype(float), 1).T, np.zeros(len(labels))
        for label, theirs in positives.items():
            place = partial(theirs.searchsorted, scores[label])
            beaten_by = len(theirs) - (place("left") + place("right")) / 2
            total += (labels != label) * beaten_by / (len(theirs) * (len(own) - len(theirs)))
        return total / len(classes)

    return shares
