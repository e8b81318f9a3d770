"""An experiment script's command line."""

import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path

from imgcls_jax import cluster, terminal
from imgcls_jax.cli.output import parse, plain_errors, report
from imgcls_jax.cluster import Job
from imgcls_jax.comparison import Variants, run_comparison
from imgcls_jax.errors import Interrupted
from imgcls_jax.experiment import Experiment
from imgcls_jax.reports.tables import comparison_text, result_text
from imgcls_jax.runner import calling_script, run, run_name
from imgcls_jax.store import folder
from imgcls_jax.store.run import CONFIG


@dataclass(frozen=True)
class Flags:
    experiment: Experiment
    out: Path | None = None
    """The run's folder, which must be new. None: runs/NAME/TIME."""
    resume: bool = False
    """Continue the run in --out from its latest checkpoint."""
    json: bool = False
    """Print the result as JSON."""
    job: Job = field(default_factory=Job)


def main(experiment: Experiment, args: list[str] | None = None) -> None:
    """Run `experiment` as the command line changes it, and print the result."""
    script = calling_script()
    with plain_errors():
        flags = parse(Flags, args, default=Flags(experiment))
        flags.job.join()
        try:
            finished = run(flags.experiment, flags.out, resume=flags.resume, script=script)
        except Interrupted as stop:
            _say_how_to_resume(flags, stop.folder)
            raise
        if cluster.is_leader():
            report(finished.result, result_text, flags.json)


def main_comparison(
    experiment: Experiment, variants: Variants, seeds: int = 3, args: list[str] | None = None
) -> None:
    """Like `main`, for each of `variants` (a name, and the settings it changes) on each seed."""
    script = calling_script()
    with plain_errors():
        flags = parse(Flags, args, default=Flags(experiment))
        if not (flags.resume and flags.out and any(flags.out.glob(f"*/{CONFIG}"))):
            folder.check_target(flags.out, flags.resume)
        out = flags.out or folder.new_folder(run_name(script))
        try:
            result = run_comparison(
                flags.experiment, variants, seeds, out, resume=flags.resume, script=script
            )
        except Interrupted:
            _say_how_to_resume(flags, out)
            raise
        terminal.say(f"Figure: {out / 'comparison.png'}")
        report(result, comparison_text, flags.json)


def _say_how_to_resume(flags: Flags, out: Path) -> None:
    command = [*sys.orig_argv]
    command += ["--out", str(out)] * (flags.out is None) + ["--resume"] * (not flags.resume)
    terminal.say(f"Stopped, and saved. Go on with\n  {shlex.join(command)}")
