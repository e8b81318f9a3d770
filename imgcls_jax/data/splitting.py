"""Which images train, which validate and which test."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Int

from imgcls_jax import files, terminal
from imgcls_jax.data.dataset import UNLABELLED, Dataset
from imgcls_jax.data.source import Problem, refuse_or_skip
from imgcls_jax.errors import UserError

TEST_FRACTION = 0.2
TEST_SEED = 0  # not the experiment's, so that all runs on the same data share one test set


@dataclass(frozen=True)
class Splits:
    train: Dataset
    validation: Dataset
    test: Dataset
    origin: str  # a digest of all that they were drawn from, and so the same for every seed

    @property
    def parts(self) -> dict[str, Dataset]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    def overlap(self) -> dict[str, int]:
        """Held-out images of which the source's own splits put an exact copy in an earlier one."""
        train, validation, test = (part.digests for part in self.parts.values())
        return {
            "test": int(np.isin(test, np.concatenate([train, validation])).sum()),
            "validation": int(np.isin(validation, train).sum()),
        }

    def record(self) -> dict[str, Any]:
        """split.json, from which the same images can be found again whatever else has changed."""
        labels = np.concatenate([part.labels for part in self.parts.values()]).astype("<i4")
        return {
            **{name: part.digests.tolist() for name, part in self.parts.items()},
            "test_ids": self.test.ids.tolist(),
            "test_labels": self.test.labels.tolist(),
            "labels_sha256": hashlib.sha256(labels.tobytes()).hexdigest(),
        }


def split(
    dataset: Dataset,
    *,
    validation: float = 0.1,
    train_size: int | None = None,
    seed: int = 0,
    skip_bad: bool = False,
    fold: tuple[int, int] | None = None,
    leave_out: frozenset[str] = frozenset(),
) -> Splits:
    """Use the source's own splits, and hold out from its training images those that it lacks."""
    dataset = _without_listed_faults(dataset, leave_out)
    dataset = usable(without_unlabelled_test(dataset), skip_bad)
    train, held, test = (
        dataset.select(dataset.splits == name) for name in ("train", "validation", "test")
    )
    classes = tuple(dataset.class_names[label] for label in np.unique(train.labels))
    if len(classes) < 2:
        found = f"only the class {classes[0]}" if classes else "no training images"
        raise UserError(
            f"{dataset.name} has {found}. Training takes two classes or more, each in a folder or "
            "under a label of its own."
        )
    if not len(test):
        terminal.say(f"The data has no test split, so {TEST_FRACTION:.0%} is held out as one.")
        train, test = _hold_out(train, TEST_FRACTION, TEST_SEED)
    if validation == 0 or fold:
        train = dataset.select(np.isin(dataset.rows, [*train.rows, *held.rows]))
        train, held = _fold(train, *fold, seed) if fold else (train, held.select(np.arange(0)))
    elif not len(held):
        train, held = _hold_out(train, validation, seed)
    if leave_out:  # only now, so that the list moves no other image to another split
        train = _without(train, leave_out)
    if train_size is not None:
        if not len(classes) <= train_size <= len(train):
            raise UserError(
                f"--train-size must be from {len(classes)}, one image a class, to {len(train):,}, "
                f"all that are left for training; not {train_size:,}."
            )
        train = train.select(
            np.sort(stratified(train.labels, train_size, seed, first_of_each=True))
        )
    train, held, test = (part.with_classes(classes) for part in (train, held, test))
    return Splits(train, held, test, _origin(dataset, leave_out))


def stratified(
    labels: Int[np.ndarray, " n"], count: int, seed: int, first_of_each: bool = False
) -> Int[np.ndarray, " count"]:
    """A random choice with the classes in proportion.

    With `first_of_each` it has every class. Without, it leaves an image of every class behind.
    """
    order = np.lexsort([np.random.default_rng(seed).random(len(labels)), labels])
    sorted_labels = labels[order]
    rank = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    class_size = np.bincount(labels)[sorted_labels]
    turn = (rank + 0.5) / class_size
    if first_of_each:
        turn[rank == 0] = 0
    else:
        order, turn = order[rank < class_size - 1], turn[rank < class_size - 1]
    return order[np.argsort(turn, kind="stable")[:count]]


def _origin(dataset: Dataset, leave_out: frozenset[str]) -> str:
    columns = dataset.digests, dataset.labels, dataset.splits
    content = b"".join(column.tobytes() for column in columns) + ascii(sorted(leave_out)).encode()
    return files.digest_of(content)


def _hold_out(dataset: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    """(rest, held). Copies of one image stay on one side."""
    _, distinct, copy_of = np.unique(dataset.digests, return_index=True, return_inverse=True)
    count = max(1, round(fraction * len(distinct)))
    is_held = np.isin(copy_of, stratified(dataset.labels[distinct], count, seed))
    if not is_held.any():
        raise UserError(f"{dataset.name} has too few different images to hold any out. Add more.")
    return dataset.select(~is_held), dataset.select(is_held)


def _fold(dataset: Dataset, index: int, folds: int, seed: int) -> tuple[Dataset, Dataset]:
    """(rest, held), stratified. Over all indices, each image is held once, with its copies."""
    _, distinct, copy_of = np.unique(dataset.digests, return_index=True, return_inverse=True)
    if len(distinct) < folds:
        raise UserError(f"{dataset.name} has too few different images for {folds} folds.")
    chance = np.random.default_rng(seed).random(len(distinct))
    is_held = np.isin(copy_of, np.lexsort([chance, dataset.labels[distinct]])[index::folds])
    return dataset.select(~is_held), dataset.select(is_held)


def _without_listed_faults(dataset: Dataset, ids: frozenset[str]) -> Dataset:
    """An unreadable or unlabelled image is no error once the user has listed it."""
    if not ids:
        return dataset
    if not ids & {*dataset.ids, *(problem.id for problem in dataset.problems)}:
        raise UserError(f"{dataset.name} has none of the images to leave out. Is it their data?")
    problems = tuple(problem for problem in dataset.problems if problem.id not in ids)
    is_kept = (dataset.labels != UNLABELLED) | [id not in ids for id in dataset.ids]
    return replace(dataset.select(is_kept), problems=problems)


def _without(train: Dataset, ids: frozenset[str]) -> Dataset:
    """Validation and test images all stay. Without its hard ones, any model would look better."""
    kept = train.select(np.array([id not in ids for id in train.ids]))
    if not len(kept):
        raise UserError("--leave-out lists every training image. Shorten the list.")
    terminal.say(f"Leaving out the {len(train) - len(kept):,} listed images that are for training.")
    return kept


def without_unlabelled_test(dataset: Dataset) -> Dataset:
    """A contest's test split has no labels: it is for `imgcls predict`."""
    is_test, unlabelled = dataset.splits == "test", dataset.labels == UNLABELLED
    if "-1" in dataset.class_names:  # how records say that a label is withheld
        withheld = dataset.labels == dataset.class_names.index("-1")
        unlabelled = withheld if np.array_equal(withheld, is_test) else unlabelled
    if is_test.any() and unlabelled[is_test].all() and not unlabelled.all():
        terminal.say(f"Not using the {is_test.sum():,} test images, which have no labels.")
        problems = tuple(problem for problem in dataset.problems if problem.split != "test")
        return replace(dataset.select(~is_test), problems=problems)
    return dataset


def usable(dataset: Dataset, skip_bad: bool) -> Dataset:
    unlabelled = dataset.labels == UNLABELLED
    if len(dataset) and unlabelled.all():
        raise UserError(f"{dataset.name} has no labels: each image {dataset.why_unlabelled}.")
    more = [Problem(id, dataset.why_unlabelled) for id in dataset.ids[unlabelled]]
    problems = (*dataset.problems, *more)
    refuse_or_skip(problems, skip_bad)
    return replace(dataset.select(~unlabelled), problems=problems)
