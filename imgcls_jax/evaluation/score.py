"""The score: half for accuracy, half for being small."""

from typing import Any

import jax


def count_parameters(variables: Any) -> int:
    """Every stored number that inference needs, BatchNorm's statistics included."""
    return sum(leaf.size for leaf in jax.tree.leaves(variables))


def size_mibit(count: int) -> float:
    """Each number counts as 32 bits, whatever its dtype."""
    return count * 32 / 1024**2


def score(accuracy: float, count: int) -> float:
    """Out of 100. A model of up to 32,768 parameters earns the whole size half."""
    return 50 * (accuracy + 1 / max(size_mibit(count), 1))
