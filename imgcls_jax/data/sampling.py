"""Random draws in which an image's luck depends on that image, and not on what else is there.

So adding or removing an image moves at most a few others, at the edge of a draw.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

from imgcls_jax.data.dataset import Dataset

Mask = Bool[np.ndarray, " n"]
Luck = Shaped[np.ndarray, " n"]  # uint64; the lowest is drawn first


class Units(NamedTuple):
    """The groups of a data set, which are drawn whole."""

    of_image: Int[np.ndarray, " images"]
    labels: Int[np.ndarray, " n"]  # the rarest of each one's classes
    luck: Luck


def luck_of(digests: np.ndarray, purpose: str, seed: int) -> Luck:
    """The digests, stirred with the purpose and the seed by SplitMix64's finaliser."""
    salt = np.random.SeedSequence([seed, *purpose.encode()]).generate_state(1, np.uint64)
    x = np.frombuffer(bytes.fromhex("".join(digests.tolist())), ">u8") ^ salt
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x


def units_of(dataset: Dataset, purpose: str, seed: int) -> Units:
    labels = dataset.labels
    rarest_first = np.lexsort([labels, np.bincount(labels)[labels]])
    luck = luck_of(dataset.groups, purpose, seed)
    distinct, first = np.unique(luck[rarest_first], return_index=True)
    return Units(np.searchsorted(distinct, luck), labels[rarest_first[first]], distinct)


def ranks(labels: Int[np.ndarray, " n"], luck: Luck) -> tuple[np.ndarray, np.ndarray]:
    """Each one's place within its class, and the size of that class."""
    order, rank = np.lexsort([luck, labels]), np.empty(len(labels), int)
    rank[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return rank, np.bincount(labels)[labels]


def in_proportion(
    labels: Int[np.ndarray, " n"], luck: Luck, first_of_each: bool = False
) -> np.ndarray:
    """An order of which every start has the classes in proportion. Luck breaks the ties."""
    rank, size = ranks(labels, luck)
    turn = np.where(first_of_each & (rank == 0), 0, (rank + 0.5) / size)
    return np.lexsort([luck, turn])


def share_of_each_class(dataset: Dataset, fraction: float) -> Mask:
    """The same for every seed. It has each class that can spare a group."""
    units = units_of(dataset, "test", 0)
    rank, size = ranks(units.labels, units.luck)
    held = _leaving_each_class(dataset, units, rank < np.round(fraction * size).clip(1))
    # Where a group has several classes, one class may still be missing.
    for label in np.setdiff1d(dataset.labels, dataset.labels[held[units.of_image]]):
        for unit in np.unique(units.of_image[dataset.labels == label])[:-1]:
            rest = dataset.labels[~held[units.of_image] & (units.of_image != unit)]
            if label in dataset.labels[held[units.of_image]]:
                break
            held[unit] = np.isin(dataset.labels[units.of_image == unit], rest).all()
    return held[units.of_image]


def share_of_all(dataset: Dataset, fraction: float, seed: int, barred: Mask) -> Mask:
    """With the classes in proportion, and as much of `fraction` as is not `barred`."""
    units = units_of(dataset, "validation", seed)
    count = max(1, round(fraction * len(units.luck)))
    rank, size = ranks(units.labels, units.luck)
    is_free = np.bincount(units.of_image, barred) == 0
    # Of a class that has nothing barred, the last one is kept for training.
    has_barred = np.bincount(units.labels, ~is_free)[units.labels] > 0
    free = np.flatnonzero(is_free & ((rank < size - 1) | has_barred))
    order = in_proportion(units.labels[is_free], units.luck[is_free])
    order = np.flatnonzero(is_free)[order]
    held = np.zeros(len(units.luck), bool)
    held[order[np.isin(order, free)][:count]] = True
    return held[units.of_image]


def fold(dataset: Dataset, index: int, folds: int, seed: int) -> Mask:
    """Stratified. Over all indices, each group is held out once."""
    units = units_of(dataset, "fold", seed)
    return np.isin(units.of_image, np.lexsort([units.luck, units.labels])[index::folds])


def _leaving_each_class(dataset: Dataset, units: Units, held: Mask) -> Mask:
    """Give back a group of each class that would else have none left to train on."""
    if not len(emptied := np.setdiff1d(dataset.labels, dataset.labels[~held[units.of_image]])):
        return held
    last = np.zeros(dataset.labels.max() + 1, int)
    np.maximum.at(last, dataset.labels, units.of_image)
    held[last[emptied]] = False
    return held
