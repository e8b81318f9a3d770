"""Metrics from a verdict on every image, so that none can depend on a batch size."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import log_softmax

from imgcls_jax import metrics
from imgcls_jax.data.dataset import Dataset
from imgcls_jax.inference.batches import Logits


def verdicts(logits: Logits, labels: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n 4"]:
    """All that an Outcome needs of the logits: prediction, confidence, loss, and label's rank."""
    logs = log_softmax(logits.astype(float), 1)
    losses, ranks = -logs[np.arange(len(logs)), labels], metrics.label_ranks(logits, labels)
    return np.column_stack([logits.argmax(1), np.exp(logs.max(1)), losses, ranks])


@dataclass(frozen=True)
class Outcome:
    """What a model said about each image of a labelled set."""

    dataset: Dataset
    verdicts: Float[np.ndarray, "n 4"]

    @cached_property
    def predictions(self) -> Int[np.ndarray, " n"]:
        return self.verdicts[:, 0].astype(int)

    @property
    def confidences(self) -> Float[np.ndarray, " n"]:
        return self.verdicts[:, 1]

    @property
    def losses(self) -> Float[np.ndarray, " n"]:
        """Plain cross-entropy, whatever loss the model was trained with."""
        return self.verdicts[:, 2]

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    @property
    def is_right(self) -> Bool[np.ndarray, " n"]:
        return self.predictions == self.dataset.labels

    @property
    def accuracy(self) -> float:
        return float(self.is_right.mean())

    @property
    def accuracy_interval(self) -> list[float]:
        """Wilson's 95% confidence interval, for the chance in which test images were drawn."""
        count, z = len(self.dataset), NormalDist().inv_cdf(0.975)
        centre = self.accuracy * count + z**2 / 2
        margin = z * math.sqrt(self.accuracy * (1 - self.accuracy) * count + z**2 / 4)
        return (np.array([centre - margin, centre + margin]) / (count + z**2)).clip(0, 1).tolist()

    @property
    def top5_accuracy(self) -> float:
        return float(np.mean(self.verdicts[:, 3] < 5))

    @property
    def balanced_accuracy(self) -> float:
        return metrics.balanced_accuracy(self.predictions, self.dataset.labels)

    @property
    def macro_f1(self) -> float:
        return metrics.macro_f1(self.predictions, self.dataset.labels)

    @property
    def ece(self) -> float:
        """The expected calibration error."""
        return metrics.calibration_error(self.confidences, self.is_right)

    def by_class(self) -> list[dict[str, Any]]:
        """A class's accuracy is its recall. A figure with nothing to count is None."""
        names = self.dataset.class_names
        counts = metrics.class_counts(self.predictions, self.dataset.labels, len(names))
        right, true, predicted = (values.tolist() for values in counts)
        return [
            {
                "class": name,
                "images": true[index],
                "accuracy": right[index] / true[index] if true[index] else None,
                "precision": right[index] / predicted[index] if predicted[index] else None,
            }
            for index, name in enumerate(names)
        ]

    def hardest(self, count: int) -> Int[np.ndarray, " count"]:
        """The places of the images with the highest loss, the highest first."""
        return np.argsort(-self.losses, kind="stable")[:count]

    def most_confused(self, count: int) -> list[tuple[int, int, int]]:
        """(true class, predicted class, images), commonest first."""
        pairs = np.column_stack([self.dataset.labels, self.predictions])
        mistakes, images = np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0, return_counts=True)
        commonest = np.argsort(-images, kind="stable")[:count]
        return [(int(mistakes[i, 0]), int(mistakes[i, 1]), int(images[i])) for i in commonest]
