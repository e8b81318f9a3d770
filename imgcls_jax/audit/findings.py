"""Everything that is wrong with a data set, and the images that training is better without."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from imgcls_jax.audit import duplicates
from imgcls_jax.audit.suspects import Finding, find_suspects
from imgcls_jax.data.dataset import UNLABELLED, Dataset
from imgcls_jax.data.splitting import with_test_split
from imgcls_jax.errors import UserError

MOST_BLANK_RANGE = 8  # between a channel's darkest and brightest pixel, of 255
SCARCE = 1 / 3  # of the largest class


def find_faults(dataset: Dataset, run: Path | None = None) -> dict[str, Any]:
    """Images appear as dicts, whose "row" is their place in `dataset`."""
    dataset = _with_test_split(dataset)
    names = [*dataset.class_names, None]

    def image(row: int) -> Finding:
        label, part = names[dataset.labels[row]], str(dataset.splits[row])
        return {"id": dataset.ids[row], "label": label, "split": part, "row": row}

    suspects = find_suspects(dataset, run) if run else {}
    for kind in {"suspect_labels", "strangers"} & set(suspects):
        suspects[kind] = [image(x["row"]) | x for x in suspects[kind]]
    ranges, signatures, colours = _measure(dataset)
    # What is left of a blank image is noise, and exact copies need to be searched for only once.
    searched = np.unique(dataset.pictures, return_index=True)[1]
    searched = np.sort(searched[ranges[searched] > MOST_BLANK_RANGE])
    near = duplicates.of_one_colour(searched[duplicates.near_pairs(signatures[searched])], colours)
    pairs = np.concatenate([duplicates.exact_pairs(dataset.pictures), near])
    is_unlabelled = (dataset.labels == UNLABELLED) & (dataset.splits != "test")
    groups = []
    for rows in duplicates.groups(pairs, len(dataset)):
        parts = set(dataset.splits[rows].tolist())
        groups.append(
            {
                "exact": len(set(dataset.pictures[rows].tolist())) == 1,
                "labels_conflict": len(set(dataset.labels[rows].tolist()) - {UNLABELLED}) > 1,
                "leaks_test": "test" in parts and len(parts) > 1,
                "images": [image(row) for row in rows],
            }
        )
    return {
        "data": dataset.name,
        "images": len(dataset),
        "duplicates": groups,
        "blank": [
            image(row) | {"constant": not ranges[row]}
            for row in np.flatnonzero(ranges <= MOST_BLANK_RANGE).tolist()
        ],
        "unlabelled": [image(row) for row in np.flatnonzero(is_unlabelled).tolist()],
        "unreadable": [problem._asdict() for problem in dataset.problems],
        **_balance(dataset),
        **suspects,
    }


def to_leave_out(faults: dict[str, Any]) -> dict[str, str]:
    """A reason for each id. Test images stay: to drop the hard ones would flatter every model."""
    reasons = {problem["id"]: problem["reason"] for problem in faults["unreadable"]}
    for image, reason in _reasons(faults):
        if image["split"] != "test":
            reasons.setdefault(image["id"], reason)
    return reasons


def _reasons(faults: dict[str, Any]) -> Iterator[tuple[Finding, str]]:
    yield from ((image, "blank") for image in faults["blank"])
    if faults["training_images_by_class"]:  # a set with no labels at all is not for training
        yield from ((image, "has no label") for image in faults["unlabelled"])
    for group in faults["duplicates"]:
        images = sorted(group["images"], key=_first_to_keep)
        if group["leaks_test"]:
            yield from ((image, f"copy of the test image {images[0]['id']}") for image in images)
        elif group["labels_conflict"]:
            yield from ((image, "has a copy under another label") for image in images)
        else:
            kept = images[0]["id"]  # which a CSV can list twice
            yield from ((image, f"copy of {kept}") for image in images if image["id"] != kept)
    for image in faults.get("suspect_labels", ()):
        if image["confident"]:
            yield image, f"looks like {image['predicted']}"


def _first_to_keep(image: Finding) -> tuple[bool, ...]:
    """A held-out image, since `--leave-out` removes only training images."""
    return image["split"] != "test", image["label"] is None, image["split"] != "validation"


def _with_test_split(dataset: Dataset) -> Dataset:
    """Where the data has no test images, mark those that every run would hold out."""
    labelled = replace(dataset.select(dataset.labels != UNLABELLED), problems=())
    try:
        drawn = with_test_split(labelled)
        is_test = np.isin(dataset.rows, drawn.rows[drawn.splits == "test"])
    except UserError:  # no run could train on it, but it can still be audited
        return dataset
    return replace(dataset, splits=np.where(is_test, "test", dataset.splits))


def _measure(dataset: Dataset) -> list[np.ndarray]:
    ranges, signatures, colours = [], [], []
    for images in dataset.in_pieces():
        channels = np.ascontiguousarray(np.moveaxis(images, 3, 1))
        ranges.append(np.ptp(channels, axis=(2, 3)).max(1))
        signatures.append(duplicates.signatures(images))
        colours.append(duplicates.colours(images))
    return [np.concatenate(pieces) for pieces in (ranges, signatures, colours)]


def _balance(dataset: Dataset) -> dict[str, Any]:
    by_class = dataset.select(dataset.splits != "test").class_counts()
    enough = SCARCE * max(by_class.values(), default=0)
    return {
        "training_images_by_class": by_class,
        "scarce_classes": [name for name, count in by_class.items() if count < enough],
    }
