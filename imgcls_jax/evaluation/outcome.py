"""Metrics from a verdict on every image, so that none can depend on a batch size."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.special import log_softmax

from imgcls_jax.data.dataset import Dataset
from imgcls_jax.inference.batches import Logits


def verdicts(logits: Logits, labels: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n 3"]:
    """All that an Outcome needs of the logits: the prediction, its confidence and the loss."""
    logs = log_softmax(logits.astype(float), 1)
    return np.column_stack(
        [logits.argmax(1), np.exp(logs.max(1)), -logs[np.arange(len(logs)), labels]]
    )


@dataclass(frozen=True)
class Outcome:
    """What a model said about each image of a labelled set."""

    dataset: Dataset
    verdicts: Float[np.ndarray, "n 3"]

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
    def accuracy(self) -> float:
        return float(np.mean(self.predictions == self.dataset.labels))

    def by_class(self) -> list[dict[str, Any]]:
        """A class's accuracy is its recall. A figure with nothing to count is None."""
        names, labels = self.dataset.class_names, self.dataset.labels
        right, true, predicted = (
            np.bincount(values, minlength=len(names)).tolist()
            for values in (labels[self.predictions == labels], labels, self.predictions)
        )
        return [
            {
                "class": name,
                "images": true[index],
                "accuracy": right[index] / true[index] if true[index] else None,
                "precision": right[index] / predicted[index] if predicted[index] else None,
            }
            for index, name in enumerate(names)
        ]

    def most_confused(self, count: int) -> list[tuple[int, int, int]]:
        """(true class, predicted class, images), commonest first."""
        pairs = np.column_stack([self.dataset.labels, self.predictions])
        mistakes, images = np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0, return_counts=True)
        commonest = np.argsort(-images, kind="stable")[:count]
        return [(int(mistakes[i, 0]), int(mistakes[i, 1]), int(images[i])) for i in commonest]
