"""Which images a saved run is scored on. `record` is its split.json."""

from dataclasses import replace
from typing import Any

import numpy as np

from imgcls_jax.data.dataset import UNLABELLED, Dataset
from imgcls_jax.data.labels import missing_marks
from imgcls_jax.data.record import Record, are_among, known_as, with_their_groups
from imgcls_jax.data.splitting import usable, without_unlabelled_test
from imgcls_jax.errors import UserError
from imgcls_jax.runtime import terminal


def unseen_test_set(dataset: Dataset, record: Record, skip_bad: bool) -> Dataset:
    """What the data holds out, or else all of it; in both cases less what the run learned from."""
    dataset = without_unlabelled_test(dataset)
    # A published test set may repeat a few training images. It is scored whole, as the run did.
    seen = with_their_groups(dataset, are_among(dataset, _learned(record)))
    seen_rows = set(dataset.rows[seen & ~are_among(dataset, known_as(record, "test"))].tolist())
    if part := _held_out_part(dataset):
        problems = tuple(problem for problem in dataset.problems if problem.split == part)
        dataset = replace(dataset.select(dataset.splits == part), problems=problems)
    dataset = usable(dataset, skip_bad)
    seen = np.array([row in seen_rows for row in dataset.rows.tolist()], bool)
    if seen.all():
        raise UserError(f"{dataset.name} has no test images that are new to the run.")
    if seen.any():
        terminal.say(f"Leaving out {seen.sum():,} images that the run trained or validated on.")
    return dataset.select(~seen)


def is_scored_as_recorded(dataset: Dataset, settings: dict[str, Any], record: Record) -> bool:
    """Whether this is the run's own data, of which `unseen_test_set` would take the wrong images.

    What --leave-out or --train-size set aside would pass for test images, copies and all. And the
    run may have been split by other rules than today's.
    """
    if not _are_all_in(dataset, record) or not are_among(dataset, known_as(record, "train")).any():
        return False
    if part := _held_out_part(dataset.select(dataset.labels != UNLABELLED)):
        held = dataset.select(dataset.splits == part)
        is_spent = are_among(held, _learned(record)).any() and not _are_all_in(held, record)
        return bool(dataset.doubt or is_spent)
    is_misread = dataset.doubt or missing_marks(dataset.class_names)
    return bool(is_misread or settings["train_size"] or settings.get("leave_out"))


def _learned(record: Record) -> set[str]:
    return known_as(record, "train") | known_as(record, "validation")


def _are_all_in(dataset: Dataset, record: Record) -> bool:
    """Of the run's test images."""
    present, pictures = (
        {*dataset.digests.tolist(), *dataset.pictures.tolist()},
        record.get("pictures", {}),
    )
    return all(x in present or pictures.get(x) in present for x in record["test"])


def _held_out_part(dataset: Dataset) -> str | None:
    parts = {*dataset.splits.tolist(), *(problem.split for problem in dataset.problems)}
    return next((part for part in ("test", "validation") if part in parts), None)
