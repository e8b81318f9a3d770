"""Images that a model disputes, judged only by runs that did not train on them."""

from pathlib import Path
from typing import Any

import numpy as np

from imgcls_jax.data.dataset import UNLABELLED, Dataset
from imgcls_jax.errors import UserError
from imgcls_jax.run_folder import held_out

STRANGERS = 100
CONFIDENT_ODDS = 20  # of another class over the label

Finding = dict[str, Any]


def find_suspects(dataset: Dataset, run: Path) -> dict[str, Any]:
    """Likely wrong labels and images that fit no class, each with the likeliest first."""
    names, by_digest = held_out.read(run)
    places = dataset.renumbered(tuple(names)).labels
    is_judged = np.isin(dataset.digests, list(by_digest)) & (places != UNLABELLED)
    rows = np.flatnonzero(is_judged & (dataset.splits != "test"))
    if not len(rows):
        raise UserError(f"{run} has predictions for no image of {dataset.name}. Name its own data.")
    opinions, labels = [by_digest[x] for x in dataset.digests[rows]], places[rows]
    predicted = np.array([max(opinion, key=opinion.__getitem__) for opinion in opinions])
    given, highest = (
        np.array([x.get(place, 0.0) for x, place in zip(opinions, chosen.tolist(), strict=True)])
        for chosen in (labels, predicted)
    )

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
        "strangers": [describe(int(i)) for i in np.argsort(highest, kind="stable")[:STRANGERS]],
    }
