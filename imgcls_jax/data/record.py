"""A run's split.json, from which its images are found again whatever else has changed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NotRequired, TypedDict

import numpy as np
from msgspec import Meta

from imgcls_jax.data.dataset import UNLABELLED, Dataset
from imgcls_jax.data.source import Problem, list_problems
from imgcls_jax.errors import UserError
from imgcls_jax.runtime import files

SPLIT = "split.json"


class Record(TypedDict):
    train: list[str]  # the digest of each image
    validation: list[str]
    test: list[str]
    test_ids: list[str]
    test_labels: list[Annotated[int, Meta(ge=0)]]
    labels_sha256: str
    pictures: NotRequired[dict[str, str]]  # by digest, where the two differ
    inherited: NotRequired[list[str]]  # what else the runs that it learned from trained on


def read_record(run: Path) -> Record:
    if not (run / SPLIT).exists():
        raise UserError(f"{run / SPLIT} is missing. Restore it from a copy.")
    record = files.read_json(run / SPLIT, Record)
    if not len(record["test"]) == len(record["test_ids"]) == len(record["test_labels"]) > 0:
        raise files.damaged(run / SPLIT, "its lists of test images do not match")
    return record


def known_as(record: Record, part: str) -> set[str]:
    """The digests and pictures of a part's images. For "train", with those that were inherited."""
    digests: list[str] = record[part]  # type: ignore[literal-required]
    pictures, inherited = record.get("pictures", {}), record.get("inherited", [])
    return {
        *digests,
        *(pictures.get(x, x) for x in digests),
        *(inherited if part == "train" else ()),
    }


def are_among(dataset: Dataset, known: set[str]) -> np.ndarray:
    """For each image, whether it, or a copy with other tags, is in `known`."""
    pairs = zip(dataset.digests.tolist(), dataset.pictures.tolist(), strict=True)
    return np.array([a in known or b in known for a, b in pairs], bool)


def with_their_groups(dataset: Dataset, marked: np.ndarray) -> np.ndarray:
    return np.isin(dataset.groups, dataset.groups[marked]) if marked.any() else marked


class Locator:
    """Finds a record's images in `dataset`: by digest, or else by picture if they were tagged."""

    def __init__(self, dataset: Dataset, record: Record, avoided: np.ndarray | None = None) -> None:
        self._dataset, self._record = dataset, record
        self.is_taken = np.zeros(len(dataset), bool)
        self._avoided = (dataset.labels == UNLABELLED) | (False if avoided is None else avoided)
        self._rows: dict[str, list[int]] = defaultdict(list)
        for row, keys in enumerate(
            zip(dataset.digests.tolist(), dataset.pictures.tolist(), strict=True)
        ):
            for key in dict.fromkeys(keys):
                self._rows[key].append(row)

    def find(self, part: str) -> list[int | None]:
        """A row for each image. Of copies, one is not taken twice while another is left."""
        dataset, pictures = self._dataset, self._record.get("pictures", {})
        digests: list[str] = self._record[part]  # type: ignore[literal-required]
        ids: Iterable = self._record["test_ids"] if part == "test" else [None] * len(digests)
        by_name = {id: row for row, id in enumerate(dataset.ids)} if part == "test" else {}
        queues: dict[str, list[int]] = {}
        found: list[int | None] = []
        for digest, id in zip(digests, ids, strict=True):
            key = digest if digest in self._rows else pictures.get(digest, digest)
            rows = self._rows.get(key, [])
            if len(rows) > 1:
                if key not in queues:  # the likeliest comes last
                    queues[key] = sorted(
                        rows, key=lambda x: (not self._avoided[x], dataset.splits[x] == part, -x)
                    )
                while len(queues[key]) > 1 and self.is_taken[queues[key][-1]]:
                    queues[key].pop()
                named = by_name.get(id)
                is_same = named is not None and key in (
                    dataset.digests[named],
                    dataset.pictures[named],
                )
                rows = [named] if named is not None and is_same else queues[key][-1:]
            found.append(rows[0] if rows else None)
            self.is_taken[rows[:1]] = True
        return found


def recorded_test_set(dataset: Dataset, record: Record, class_names: tuple[str, ...]) -> Dataset:
    """A run's own test images, even if they have been renamed or others have been added.

    They have today's labels, unless none of those is a class of the run: then the stored ones.
    """
    rows = Locator(dataset, record).find("test")
    pairs = zip(record["test_ids"], rows, strict=True)
    if lost := [Problem(id, "gone or changed") for id, row in pairs if row is None]:
        raise UserError(
            f"{dataset.name} no longer has {len(lost):,} of the run's test images:"
            f"{list_problems(lost)}\nPut them back, or name other images with --data."
        )
    test, stored = dataset.select(np.array(rows)), np.array(record["test_labels"], np.int32)
    if stored.max() >= len(class_names):
        raise UserError("The run's split.json has more classes than its config.json. Restore them.")
    labelled = test.labels != UNLABELLED
    if not set(class_names).isdisjoint(dataset.class_names) and labelled.any():
        stored[labelled] = test.select(labelled).with_classes(class_names).labels
    return replace(test, class_names=class_names, labels=stored)
