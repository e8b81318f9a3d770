"""Several runs of one experiment: its variants, each on several seeds or folds."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from imgcls_jax.errors import UserError
from imgcls_jax.experiment import Experiment
from imgcls_jax.run_folder import writer
from imgcls_jax.run_folder.reading import CONFIG, runs_inside
from imgcls_jax.runtime import cluster, files, terminal
from imgcls_jax.workflows.checks import check_experiment
from imgcls_jax.workflows.run import run
from imgcls_jax.workflows.script import run_name

Variants = Mapping[str, Mapping[str, Any]]  # a name, and the settings that it changes
Runs = Mapping[str, Experiment]


def plan(experiment: Experiment, variants: Variants, seeds: int, folds: int | None) -> Runs:
    """Each run's experiment, by the name of its folder."""
    if seeds < 1:
        raise UserError(f"--seeds must be at least 1, not {seeds}.")
    if folds is not None and folds < 2:
        raise UserError(f"--folds must be at least 2, not {folds}.")
    runs = {}
    all_seeds = range(experiment.seed, experiment.seed + seeds)
    for seed, fold, name in product(all_seeds, range(folds or 1), variants or [""]):
        parts = [name.replace("/", "%2F"), f"seed{seed}", f"fold{fold}" if folds else ""]
        changes = {
            "seed": seed,
            "fold": (fold, folds) if folds else experiment.fold,
            "comment": ": ".join(filter(None, (name, experiment.comment))),
            **variants.get(name, {}),
        }
        runs["_".join(filter(None, parts))] = planned = replace(experiment, **changes)
        check_experiment(planned)
    return runs


def run_series(
    runs: Runs,
    out: Path | None = None,
    *,
    resume: bool = False,
    script: Path | None = None,
) -> dict[str, Any]:
    """Write a folder for each run in `out`, with comparison.png and comparison.json beside them."""
    if out and (out / CONFIG).exists():
        raise UserError(f"{out} is a single run. Resume it without --seeds or --folds.")
    if resume and out:
        _check_resumable(runs, out)
    with writer.claim(out, run_name(script), resume) as out:
        begun = cluster.on_main_process(
            lambda: [name for name in runs if any((out / name).glob("*"))]
        )
        for name, experiment in runs.items():
            run(experiment, out / name, resume=name in begun, script=script)
        # Imported late, since scipy.stats and matplotlib would delay the first step.
        from imgcls_jax.workflows.comparison import compare

        result = cluster.on_main_process(lambda: compare(*(out / name for name in runs), out=out))
    terminal.say(f"Figure: {out / 'comparison.png'}")
    return result


def _check_resumable(runs: Runs, out: Path) -> None:
    begun = [run.name for run in runs_inside(out)]
    if strays := [name for name in begun if name not in runs]:
        raise UserError(
            f"Cannot resume: {out} has {strays[0]}, which these --seed, --seeds and --folds do not "
            "give. Put them back."
        )
    if begun and not (out / files.LOCK).is_symlink():
        (out / files.LOCK).touch()  # copying a folder can lose its hidden files
