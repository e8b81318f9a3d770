"""An experiment script's command line."""

import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from imgcls_jax.cli.flag_errors import OTHER_NAMES
from imgcls_jax.cli.output import parse, plain_errors, report
from imgcls_jax.errors import Interrupted, UserError
from imgcls_jax.experiment import Experiment
from imgcls_jax.reports.comparing import comparison_text
from imgcls_jax.reports.tables import result_text
from imgcls_jax.runtime import cluster, outputs, terminal
from imgcls_jax.runtime.job import Job
from imgcls_jax.workflows.lr_finder import range_test
from imgcls_jax.workflows.run import run
from imgcls_jax.workflows.script import calling_script, run_name
from imgcls_jax.workflows.series import Variants, plan, run_series


@dataclass(frozen=True)
class Flags:
    experiment: Experiment
    seeds: int = 1
    """Run this many seeds, from --seed on, and report their mean and spread."""
    folds: int | None = None
    """Cross-validate: this many runs, each of which holds out another part of the training data."""
    range_test: bool = False
    """The learning-rate finder: in place of training, plot the loss against a rising rate."""
    out: Path | None = None
    """The run's folder, which must be new. None: runs/NAME/TIME."""
    resume: bool = False
    """Continue the run in --out from its latest checkpoint."""
    json: bool = False
    """Print the result as JSON."""
    job: Job = field(default_factory=Job)


def main(experiment: Experiment, args: list[str] | None = None) -> None:
    """A script's command line: apply the flags, run the experiment, and print its result.

    Args:
        experiment: Gives the flags their defaults.
        args: Flags, such as `["--epochs", "3"]`. None: those of the command line.
    """
    _main(Flags(experiment), {}, args, calling_script())


def main_comparison(
    experiment: Experiment, variants: Variants, seeds: int = 3, args: list[str] | None = None
) -> None:
    """Like `main`, but train each variant on several seeds, and print a comparison.

    Args:
        experiment: What the variants have in common.
        variants: Each variant's name, and the settings that it changes.
        seeds: The default of `--seeds`.
        args: As for `main`.

    Example:
        main_comparison(experiment, {"plain": {"augment": None}, "augmented": {}})
    """
    _main(Flags(experiment, seeds), variants, args, calling_script())


def _main(defaults: Flags, variants: Variants, args: list[str] | None, script: Path | None) -> None:
    if args is None and terminal.in_notebook():
        args = []  # in a notebook, the command line is the kernel's
    with plain_errors():
        execute(parse(Flags, args, OTHER_NAMES, default=defaults), variants, args, script)


def execute(flags: Flags, variants: Variants, args: list[str] | None, script: Path | None) -> None:
    """Do what the flags ask, and print the result, or else how to resume."""
    flags.job.join()
    try:
        result, as_text = _work(flags, variants, script)
    except Interrupted as stop:
        command = _resuming_command(flags, stop.folder, args)
        terminal.say(f"Stopped. To go on from the latest checkpoint:\n  {command}")
        raise
    if cluster.is_main_process():
        report(result, as_text, flags.json)


def _resuming_command(flags: Flags, folder: Path, args: list[str] | None) -> str:
    more = [] if flags.out else ["--out", str(folder)]
    more += [] if flags.resume else ["--resume"]
    return shlex.join([*sys.orig_argv, *more]) if args is None else f"args={[*args, *more]}"


def _work(flags: Flags, variants: Variants, script: Path | None) -> tuple[Any, Callable]:
    experiment, out = flags.experiment, flags.out
    if flags.range_test:
        if flags.resume or flags.job != Job():
            raise UserError("--range-test is one short process. Run it without --resume or a job.")
        with outputs.new_folder(out, run_name(script)) as out:
            result = range_test(experiment, out)
        terminal.say(f"Figure: {out / 'range_test.png'}")
        return result, lambda x: f"Try --learning-rate {x['suggested_rate']:.1g}"
    if variants or flags.seeds != 1 or flags.folds is not None:
        runs = plan(experiment, variants, flags.seeds, flags.folds)
        return run_series(runs, out, resume=flags.resume, script=script), comparison_text
    return run(experiment, out, resume=flags.resume, script=script).result, result_text
