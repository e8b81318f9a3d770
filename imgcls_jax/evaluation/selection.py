"""Which images a saved run is scored on. `record` is its split.json."""

from dataclasses import replace
from typing import Any

import numpy as np

from imgcls_jax import terminal
from imgcls_jax.data.dataset import UNLABELLED, Dataset
from imgcls_jax.data.source import Problem, list_problems
from imgcls_jax.data.splitting import usable, without_unlabelled_test
from imgcls_jax.errors import UserError


def recorded_test_set(dataset: Dataset, record: dict[str, Any]) -> Dataset:
    """A run's own test images, even if they have been renamed or others have been added."""
    keys = zip(dataset.digests.tolist(), dataset.ids, dataset.labels.tolist(), strict=True)
    by_name = {(digest, id): i for i, (digest, id, label) in enumerate(keys) if label != UNLABELLED}
    by_content = {digest: place for (digest, _), place in by_name.items()}
    wanted = list(zip(record["test"], record["test_ids"], strict=True))
    if lost := [
        Problem(id, "gone or changed") for digest, id in wanted if digest not in by_content
    ]:
        raise UserError(
            f"{dataset.name} no longer has {len(lost):,} of the run's test images:"
            f"{list_problems(lost)}\nPut them back, or name other images with --data."
        )
    return dataset.select(np.array([by_name.get(key, by_content[key[0]]) for key in wanted]))


def unseen_test_set(dataset: Dataset, record: dict[str, Any], skip_bad: bool) -> Dataset:
    """The test split, or else everything; in both cases less what the run has learned from."""
    dataset = without_unlabelled_test(dataset)
    if "test" in {*dataset.splits.tolist(), *(problem.split for problem in dataset.problems)}:
        problems = tuple(problem for problem in dataset.problems if problem.split == "test")
        dataset = replace(dataset.select(dataset.splits == "test"), problems=problems)
    dataset = usable(dataset, skip_bad)
    # A published test set may repeat a few training images. It is scored whole, as the run did.
    learned = {*record["train"], *record["validation"]} - {*record["test"]}
    seen = np.array([digest in learned for digest in dataset.digests.tolist()], bool)
    if seen.all():
        raise UserError(f"{dataset.name} has no test images that are new to the run.")
    if seen.any():
        terminal.say(f"Leaving out {seen.sum():,} images that the run trained or validated on.")
    return dataset.select(~seen)


def has_unused_training_images(
    dataset: Dataset, settings: dict[str, Any], record: dict[str, Any]
) -> bool:
    """What --leave-out or --train-size set aside would pass for test images, copies and all."""
    if "test" in dataset.splits or not (settings["train_size"] or settings.get("leave_out")):
        return False
    present = set(dataset.digests.tolist())
    return present.issuperset(record["test"]) and not present.isdisjoint(record["train"])
