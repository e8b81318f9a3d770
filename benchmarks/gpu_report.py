"""Test and measure the project on one GPU, in under ten minutes.

    python benchmarks/gpu_report.py
    python benchmarks/gpu_report.py --parts race --minutes 30
    python benchmarks/gpu_report.py --small    # tries the report itself, on a CPU

Each job is a process of its own, so one that fails or hangs costs only its own time. report.json
and report.md are written again after each. It needs no network if the data is at hand.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple, get_args

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # so that a copy of the project works without being installed

from imgcls_jax.benchmark.race import one_gpu  # noqa: E402
from imgcls_jax.cli.output import parse, plain_errors  # noqa: E402
from imgcls_jax.errors import UserError  # noqa: E402
from imgcls_jax.runtime import files, outputs, terminal  # noqa: E402

Part = Literal["tests", "run", "race", "recipe", "options"]
TITLES = {
    "machine": "The machine",
    "tests": "The GPU tests",
    "run": "cifar10_vgg for an epoch: stopped, resumed and evaluated",
    "race": "The training step, beside its peers",
    "recipe": "CIFAR-10 to 94%",
    "options": "XLA's options",
}
NETWORKS = ("cifar10_vgg", "mnist_mlp", "fashion_cnn", "fashion_small_cnn", "landmark_cnn")
CAPTURED = ("+WHILE", "+WHILE,+CONVOLUTION")  # what XLA leaves out of its CUDA graphs by default


@dataclass(frozen=True)
class Flags:
    data: str = "cifar10"
    """CIFAR-10, in any form that --data reads."""
    parts: tuple[Part, ...] = get_args(Part)
    """Which to run."""
    minutes: float = 9.5
    """For all of them. Jobs that find no time left are listed as skipped."""
    peer_python: str = sys.executable
    """The interpreter that has PyTorch, and perhaps Keras."""
    small: bool = False
    """Tiny jobs on the shipped Fashion-MNIST sample, which a CPU can run. They measure nothing."""
    out: Path | None = None
    """A new folder. None: runs/gpu_report/TIME."""


class Job(NamedTuple):
    part: str
    function: str  # in gpu/jobs.py
    argument: str = ""
    share: float = 0.25  # the most that it may take of the report's time


def plan(flags: Flags) -> Iterator[Job]:
    """In order of importance."""
    jobs = [
        Job("tests", "tests"),
        Job("run", "stop_and_resume"),
        *(Job("race", "step", name) for name in (["mnist_mlp"] if flags.small else NETWORKS)),
        Job("recipe", "our_recipe"),
        Job("recipe", "airbench", "eager"),
        *([] if flags.small else [Job("recipe", "airbench", "compiled", share=0.4)]),
        *(Job("options", "command_buffers", x) for x in CAPTURED[flags.small :]),
    ]
    return (job for job in jobs if job.part in flags.parts)


def execute(job: Job, flags: Flags, out: Path, scratch: Path, seconds: float) -> dict[str, Any]:
    """The job's rows, or why it has none. Its output is kept in logs/."""
    name = f"{job.function} {job.argument}".strip()
    entry = {"part": job.part, "job": name, "rows": [], "seconds": 0}
    if seconds <= 1:
        return entry | {"error": "skipped: no time was left"}
    terminal.say(f"{TITLES[job.part]}: {name}")
    log, answer = out / "logs" / f"{name}.txt", scratch / f"{name}.json"
    settings = {"data": flags.data, "small": flags.small, "peer_python": flags.peer_python}
    command = [sys.executable, ROOT / "benchmarks/gpu/jobs.py", job.function, job.argument, answer]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    shared = {"PYTHONPATH": paths, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", **one_gpu()}
    started = time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, json.dumps(settings)],
            stdout=output,
            stderr=output,
            env=os.environ | shared,
            start_new_session=True,
        )
        try:
            process.wait(seconds)
            last_line = (log.read_text(errors="replace").strip() or "it died").splitlines()[-1]
            error = f"failed: {last_line.removeprefix('Error: ')}" if process.returncode else None
        except subprocess.TimeoutExpired:
            error = f"stopped after {seconds:.0f} seconds"
        finally:
            with suppress(ProcessLookupError):  # with its children, which would keep the GPU busy
                os.killpg(process.pid, signal.SIGKILL)
    rows = [] if error else files.read_json(answer)
    return entry | {"rows": rows, "error": error, "seconds": time.monotonic() - started}


def table(rows: list[dict[str, Any]]) -> list[str]:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.4g}" if value < 1e4 else f"{value:,.0f}"
        return "-" if value is None else str(value).replace("|", "/")

    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[name.replace("_", " ") for name in columns], ["---"] * len(columns)]
    cells += [[cell(row.get(name)) for name in columns] for row in rows]
    return [f"| {' | '.join(line)} |" for line in cells]


def markdown(entries: list[dict[str, Any]], small: bool) -> str:
    lines = ["# GPU report", ""]
    if small:
        lines += ["This is the small mode, on Fashion-MNIST. Its figures mean nothing.", ""]
    for part in dict.fromkeys(entry["part"] for entry in entries):
        jobs = [entry for entry in entries if entry["part"] == part]
        lines += [f"## {TITLES[part]}", ""]
        if rows := [row for job in jobs for row in job["rows"]]:
            lines += [*table(rows), ""]
        for job in jobs:
            lines += [f"**{job['job']}** {job['error']}", ""] if job["error"] else []
    return "\n".join(lines)


def report(flags: Flags, out: Path, scratch: Path) -> bool:
    """Whether every job succeeded."""
    total = 60 * flags.minutes
    deadline, entries = time.monotonic() + total, []
    (out / "logs").mkdir()
    for job in (Job("machine", "machine", share=1), *plan(flags)):
        seconds = min(job.share * total, deadline - time.monotonic())
        entries.append(execute(job, flags, out, scratch, seconds))
        files.write_json(out / "report.json", {"small": flags.small, "jobs": entries})
        files.write_text(out / "report.md", markdown(entries, flags.small))
        if job.part == "machine" and entries[0]["error"]:
            raise UserError(f"The first job {entries[0]['error']}")
    print(markdown(entries, flags.small))
    terminal.say(f"Saved in {out}")
    return not any(entry["error"] for entry in entries)


if __name__ == "__main__":
    with plain_errors():
        chosen = parse(Flags, None)
        with (
            outputs.new_folder(chosen.out, "gpu_report") as folder,
            TemporaryDirectory() as scratch,
        ):
            succeeded = report(chosen, folder, Path(scratch))
    sys.exit(not succeeded)
