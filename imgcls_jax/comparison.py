"""Variants of one experiment, each run on several seeds."""

import statistics
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from imgcls_jax import files
from imgcls_jax.experiment import Experiment
from imgcls_jax.runner import run
from imgcls_jax.store.run import CONFIG

Variants = Mapping[str, Mapping[str, Any]]  # a name, and the settings that it changes


def run_comparison(
    experiment: Experiment,
    variants: Variants,
    seeds: int,
    out: Path,
    *,
    resume: bool = False,
    script: Path | None = None,
) -> dict[str, Any]:
    """Write a run folder for each variant and seed in `out`, with comparison.png and .json."""
    histories: dict[str, list] = {name: [] for name in variants}
    accuracies: dict[str, list[float]] = {name: [] for name in variants}
    for seed in range(experiment.seed, experiment.seed + seeds):
        for name, changes in variants.items():
            target = out / f"{name}_seed{seed}"
            variant = replace(experiment, seed=seed, **changes)
            finished = run(
                variant, target, resume=resume and (target / CONFIG).exists(), script=script
            )
            histories[name].append(finished.history)
            accuracies[name].append(finished.result["test_accuracy"])
    from imgcls_jax.reports.run_figures import comparison  # matplotlib would delay the first step

    comparison(out / "comparison.png", histories, accuracies)
    result = {
        name: {
            "test_accuracies": values,
            "mean": statistics.mean(values),
            "std": statistics.stdev(values) if seeds > 1 else None,
        }
        for name, values in accuracies.items()
    }
    files.write_json(out / "comparison.json", result)
    return result
