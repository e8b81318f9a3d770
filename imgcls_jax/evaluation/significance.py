"""How much of a result is owed to its seeds."""

import statistics
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from scipy import stats


def summarise(results: Iterable[float], most: float = 1) -> dict[str, Any] | None:
    """The mean, the standard deviation, and a 95% interval for the mean, within 0 and `most`."""
    if not (values := list(results)):
        return None
    summary = {"values": values, "mean": statistics.mean(values), "std": None, "interval": None}
    if len(values) > 1:
        mean, std = statistics.mean(values), statistics.stdev(values)
        margin = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
        summary |= {"std": std, "interval": [max(mean - margin, 0), min(mean + margin, most)]}
    return summary


def p_value(some: Mapping[int, float], others: Mapping[int, float]) -> float | None:
    """The two-sided p-value of the gap between two means, if each has two seeds or more.

    A seed also draws the validation images, so the same seeds are compared in pairs. Other sets of
    seeds get Welch's test.
    """
    if min(len(some), len(others)) < 2:
        return None
    is_paired = some.keys() == others.keys()
    first, second = list(some.values()), [others[seed] for seed in (some if is_paired else others)]
    samples = [np.subtract(first, second)] if is_paired else [np.array(first), np.array(second)]
    if max(map(np.ptp, samples)) < 1e-10:  # on few images, seeds can agree by chance
        return 1.0 if np.mean(first) == np.mean(second) else None
    test = stats.ttest_rel if is_paired else partial(stats.ttest_ind, equal_var=False)
    return float(test(first, second).pvalue)
