"""How much of a result is owed to its seeds."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from scipy.special import stdtr, stdtrit  # Student's t, without the second that scipy.stats takes


def summarise(results: Iterable[float]) -> dict[str, Any] | None:
    """The mean, the standard deviation, and a 95% confidence interval for the mean."""
    if not (values := list(results)):
        return None
    summary = {"values": values, "mean": statistics.mean(values), "std": None, "interval": None}
    if len(values) > 1:
        mean, std = statistics.mean(values), statistics.stdev(values)
        margin = float(stdtrit(len(values) - 1, 0.975)) * std / len(values) ** 0.5
        summary |= {"std": std, "interval": [mean - margin, mean + margin]}
    return summary


def chance_of_gap(some: Mapping[int, float], others: Mapping[int, float]) -> float | None:
    """The two-sided p-value of the gap between two means, if each has two seeds or more.

    A seed also draws the validation images, so the same seeds are compared in pairs. Other sets of
    seeds get Welch's test.
    """
    if min(len(some), len(others)) < 2:
        return None
    if some.keys() == others.keys():
        samples = [[some[seed] - others[seed] for seed in some]]
    else:
        samples = [list(some.values()), [-x for x in others.values()]]
    gap = abs(sum(map(statistics.mean, samples)))
    shares = [(statistics.variance(x) / len(x), len(x) - 1) for x in samples]
    variance = sum(share for share, _ in shares)
    if variance < 1e-20:  # on few images, seeds can agree by chance, which says nothing of noise
        return None if gap else 1.0
    freedom = variance**2 / sum(share**2 / count for share, count in shares)
    return float(2 * stdtr(freedom, -gap / variance**0.5))
