"""Which images train, which validate and which test."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from imgcls_jax.data import leave_out as listed
from imgcls_jax.data import sampling
from imgcls_jax.data.dataset import UNLABELLED, Dataset
from imgcls_jax.data.record import Locator, Record, are_among, known_as, with_their_groups
from imgcls_jax.data.source import Problem, refuse_or_skip
from imgcls_jax.errors import UserError, some_of
from imgcls_jax.runtime import files, terminal

TEST_FRACTION = 0.2
PARTS = ("train", "validation", "test")


@dataclass(frozen=True)
class Splits:
    train: Dataset
    validation: Dataset
    test: Dataset
    origin: str  # a digest of all that they were drawn from, and so the same for every seed
    inherited: frozenset[str] = frozenset()  # what the runs that this one learns from trained on

    @property
    def parts(self) -> dict[str, Dataset]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    def record(self) -> Record:
        """What a run stores as split.json."""
        parts = self.parts.values()
        labels = np.concatenate([part.labels for part in parts]).astype("<i4")
        pairs = (zip(x.digests.tolist(), x.pictures.tolist(), strict=True) for x in parts)
        own = (
            {*self.train.digests.tolist(), *self.train.pictures.tolist()} if self.inherited else ()
        )
        return {
            "train": self.train.digests.tolist(),
            "validation": self.validation.digests.tolist(),
            "test": self.test.digests.tolist(),
            "test_ids": self.test.ids.tolist(),
            "test_labels": self.test.labels.tolist(),
            "labels_sha256": hashlib.sha256(labels.tobytes()).hexdigest(),
            "pictures": {a: b for some in pairs for a, b in some if a != b},
            "inherited": sorted(self.inherited.difference(own)),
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
    earlier_runs: Mapping[str, Record] | None = None,
) -> Splits:
    """Use the source's own splits, and hold out from its training images those that it lacks.

    `earlier_runs` are those that the model starts from or is taught by, by name.
    """
    left_out = listed.ids_in(dataset, leave_out)
    dataset = listed.without_listed_faults(dataset, left_out)
    dataset = with_test_split(usable(without_unlabelled_test(dataset), skip_bad))
    origin = _origin(dataset, left_out)
    classes = _classes(dataset)
    test = dataset.select(dataset.splits == "test")
    inherited = _learned_before(test, earlier_runs or {})
    rest = _without_kin_of(test, dataset.select(dataset.splits != "test"), "test")
    train, held = _hold_out_validation(rest, validation, fold, seed, inherited)
    if left_out:  # only now, so that the list moves no other image to another split
        train = _without(train, left_out)
    if train_size is not None:
        if not len(classes) <= train_size <= len(train):
            raise UserError(
                f"--train-size must be from {len(classes)}, one image a class, to {len(train):,}, "
                f"all that are left for training; not {train_size:,}."
            )
        luck = sampling.luck_of(train.pictures, "subset", seed)
        order = sampling.in_proportion(train.labels, luck, first_of_each=True)
        train = train.select(np.sort(order[:train_size]))
    train, held, test = (part.with_classes(classes) for part in (train, held, test))
    return Splits(train, held, test, origin, frozenset(inherited))


def split_as_before(
    dataset: Dataset,
    record: Record,
    class_names: tuple[str, ...],
    leave_out: frozenset[str],
    *,
    is_all: bool,
) -> Splits:
    """The splits of a stored run. `is_all` says that it used every image that was not left out."""
    left_out = listed.ids_in(dataset, leave_out)
    is_listed = listed.are_listed(dataset, left_out)
    locator, cause = Locator(dataset, record, avoided=is_listed), None
    rows = {part: locator.find(part) for part in reversed(PARTS)}
    is_usable = (dataset.labels != UNLABELLED) & (dataset.splits == "train") & ~is_listed
    if lost := sum(found.count(None) for found in rows.values()):
        cause = f"{lost:,} of its images are gone or changed"
    elif is_listed[np.array(rows["train"], int)].any():
        cause = "--leave-out lists images that it trains on"
    elif is_all and (added := is_usable & ~with_their_groups(dataset, locator.is_taken)).any():
        cause = f"it did not have {some_of(dataset.ids[added])}"
    else:
        unlabelled = dataset.ids[
            (dataset.labels == UNLABELLED) & (dataset.splits != "test") & ~is_listed
        ]
        problems = [problem for problem in dataset.problems if problem.id not in left_out]
        problems += [Problem(id, dataset.why_unlabelled) for id in unlabelled]
        dataset = replace(dataset.renumbered(class_names), problems=tuple(problems))
        train, held, test = (dataset.select(np.array(rows[part], int)) for part in PARTS)
        splits = Splits(train, held, test, "", frozenset(record.get("inherited", ())))
        if splits.record()["labels_sha256"] == record["labels_sha256"]:
            return splits
    raise UserError(
        f"Cannot resume: the images or labels of {dataset.name} differ from the run's: "
        f"{cause or 'some have other labels'}. Put them back."
    )


def with_test_split(dataset: Dataset) -> Dataset:
    """Its own; or its validation split, if it holds out no other; or else a share of each class."""
    if "test" in dataset.splits:
        return dataset
    if "validation" in dataset.splits:
        terminal.say("The data holds out only a validation split, so that is the test set.")
        is_test = dataset.splits == "validation"
    else:
        _classes(dataset)
        terminal.say(f"The data has no test split, so {TEST_FRACTION:.0%} is held out as one.")
        is_test = _some(sampling.share_of_each_class(dataset, TEST_FRACTION), dataset)
    return replace(dataset, splits=np.where(is_test, "test", dataset.splits))


def _classes(dataset: Dataset) -> tuple[str, ...]:
    labels = np.unique(dataset.labels[dataset.splits == "train"])
    if len(classes := tuple(dataset.class_names[label] for label in labels)) < 2:
        found = f"only the class {classes[0]}" if classes else "no training images"
        raise UserError(
            f"{dataset.name} has {found}. Training takes two classes or more, each in a folder or "
            "under a label of its own."
        )
    return classes


def _origin(dataset: Dataset, leave_out: frozenset[str]) -> str:
    columns = dataset.pictures, dataset.labels, dataset.splits
    content = b"".join(column.tobytes() for column in columns) + ascii(sorted(leave_out)).encode()
    return files.digest_of(content)


def _learned_before(test: Dataset, runs: Mapping[str, Record]) -> set[str]:
    """What those runs trained on. None may have trained on a test image, or been chosen by one."""
    learned: set[str] = set()
    for name, record in runs.items():
        trained = known_as(record, "train")
        # A published test set may repeat a few training images, and is still scored whole.
        used = (trained | known_as(record, "validation")) - known_as(record, "test")
        if (leaked := are_among(test, used)).any():
            raise UserError(
                f"The run {name} trained or validated on {leaked.sum():,} of this data's test "
                f"images ({some_of(test.ids[leaked])}), so a model that learns from it cannot be "
                "scored on them. Train that run again on this data, or give this data a test "
                "split of new images."
            )
        learned |= trained
    return learned


def _without_kin_of(held: Dataset, rest: Dataset, part: str) -> Dataset:
    """The data's own splits may have one image, or one group, on both sides."""
    groups = set(held.groups.tolist())  # `np.isin` would sort strings, which is slow
    is_kin = np.array([group in groups for group in rest.groups.tolist()], bool)
    if not is_kin.any():
        return rest
    kept = rest.select(~is_kin)
    if len(lost := np.setdiff1d(rest.labels, kept.labels)):
        raise UserError(
            f"Every training image of the class {rest.class_names[lost[0]]} has a copy, or its "
            f"group, in the {part} split of {rest.name}. Hold out other images."
        )
    terminal.say(f"Leaving out {is_kin.sum():,} images with a copy or a group in the {part} split.")
    return kept


def _hold_out_validation(
    dataset: Dataset, fraction: float, fold: tuple[int, int] | None, seed: int, learned: set[str]
) -> tuple[Dataset, Dataset]:
    is_held = dataset.splits == "validation"
    if not fraction and not fold:
        return dataset, dataset.select(np.arange(0))
    barred = np.zeros(len(dataset), bool)
    if learned:
        barred = with_their_groups(dataset, are_among(dataset, learned))
    if fold:
        if len(set(dataset.groups.tolist())) < fold[1]:
            raise UserError(f"{dataset.name} has too few different images for {fold[1]} folds.")
        is_held = sampling.fold(dataset, *fold, seed) & ~barred
    elif (is_held := is_held & ~barred).any():
        held = dataset.select(is_held)
        return _without_kin_of(held, dataset.select(~is_held), "validation"), held
    else:
        is_held = sampling.share_of_all(dataset, fraction, seed, barred)
    if barred.any() and not is_held.any():
        terminal.say(
            "Going on without validation, since the run that this one learns from trained on all "
            "the images that could validate it. The last epoch is scored."
        )
    else:
        _some(is_held, dataset)
    return dataset.select(~is_held), dataset.select(is_held)


def _some(is_held: np.ndarray, dataset: Dataset) -> np.ndarray:
    if not is_held.any():
        raise UserError(f"{dataset.name} has too few different images to hold any out. Add more.")
    return is_held


def _without(train: Dataset, ids: frozenset[str]) -> Dataset:
    """Validation and test images all stay. Without its hard ones, any model would look better."""
    kept = train.select(~listed.are_listed(train, ids))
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
