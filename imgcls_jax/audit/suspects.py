"""Images that a model disputes, judged only by runs that did not train on them."""

from pathlib import Path
from typing import Any

import numpy as np

from imgcls_jax.data.dataset import UNLABELLED, Dataset
from imgcls_jax.errors import UserError
from imgcls_jax.store import held_out

STRANGERS = 100
CONFIDENT_ODDS = 20  # of another class over the label

Finding = dict[str, Any]


def find_suspects(dataset: Dataset, run: Path) -> dict[str, Any]:
    """Likely wrong labels and images that fit no class, each with the likeliest first."""
    names, by_digest = held_out.read(run)
    places = np.array([*(names.index(x) if x in names else -1 for x in dataset.class_names), -1])
    is_judged = np.isin(dataset.digests, list(by_digest)) & (places[dataset.labels] != UNLABELLED)
    rows = np.flatnonzero(is_judged & (dataset.splits != "test"))
    if not len(rows):
        raise UserError(f"{run} has predictions for no image of {dataset.name}. Name its own data.")
    probabilities = np.stack([by_digest[digest] for digest in dataset.digests[rows]])
    labels, predicted = places[dataset.labels[rows]], probabilities.argmax(1)
    given, highest = probabilities[np.arange(len(rows)), labels], probabilities.max(1)

    def describe(place: int) -> Finding:
        return {
            "row": int(rows[place]),
            "predicted": names[predicted[place]],
            "confidence": float(highest[place]),
            "label_confidence": float(given[place]),
        }

    doubted = np.argsort(given, kind="stable")
    disputed = doubted[predicted[doubted] != labels[doubted]]
    return {
        "images_judged": len(rows),
        "suspect_labels": [
            describe(i) | {"confident": bool(highest[i] >= CONFIDENT_ODDS * given[i])}
            for i in disputed
        ],
        "strangers": [describe(i) for i in np.argsort(highest, kind="stable")[:STRANGERS]],
    }
