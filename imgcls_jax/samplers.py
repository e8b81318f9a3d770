"""Samplers choose the images that each epoch sees, and their order.

A sampler gives the same number of indices in every epoch, and may repeat an image. All its
randomness must come from the generator that it is given, so that a resumed run sees the same.
"""

import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Int

Indices = Int[np.ndarray, " images"]
Sampler = Callable[[np.random.Generator, Int[np.ndarray, " n"], int], Indices]


def shuffled(random: np.random.Generator, labels: Int[np.ndarray, " n"], epoch: int) -> Indices:
    """Every image once, in a random order. This is the default.

    Args:
        random: A generator that depends on the seed and the epoch.
        labels: The class of each training image.
        epoch: Counted from 0.

    Returns:
        Indices into the training set.
    """
    return random.permutation(len(labels))


def repeated(
    random: np.random.Generator, labels: Int[np.ndarray, " n"], epoch: int, *, at_least: int
) -> Indices:
    """Whole passes over the images, so that a small set gets as many steps as a larger one.

    Args:
        random, labels, epoch: As for `shuffled`.
        at_least: The fewest images in an epoch. A set of that size or more gets one pass.

    Returns:
        Indices into the training set.
    """
    passes = math.ceil(at_least / len(labels))
    return np.concatenate([random.permutation(len(labels)) for _ in range(max(passes, 1))])


def balanced(random: np.random.Generator, labels: Int[np.ndarray, " n"], epoch: int) -> Indices:
    """Class-balanced sampling: all classes equally often, in an epoch of the usual length.

    A rare class repeats its images, and a common one shows a different part of them each epoch.
    See Kang et al., 2020, "Decoupling Representation and Classifier for Long-Tailed Recognition".

    Args:
        random, labels, epoch: As for `shuffled`.

    Returns:
        Indices into the training set.
    """
    order = random.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    classes = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    shares = random.permutation([len(part) for part in np.array_split(order, len(classes))])
    return random.permutation(np.concatenate(list(map(np.resize, classes, shares))))
