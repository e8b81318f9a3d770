"""One contender's process: python -m imgcls_jax.benchmark.worker JOB_FOLDER MODULE OPTIONS.

It answers each request on standard input with a line of JSON. It needs only numpy and the
contender's own framework, so a peer can live in another environment.
"""

import importlib
import json
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

SECONDS_A_ROUND = 1.0


@dataclass(frozen=True)
class Contender:
    """Both functions go once through the job's images, and return only when the device is done."""

    train: Callable[[], object]
    infer: Callable[[], object]
    count: int  # of stored numbers, to prove that all contenders have the same network


def seconds_each(function: Callable[[], object], at_least: float = 0) -> float:
    started, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - started < at_least:
        function()
        calls += 1
    return (time.perf_counter() - started) / calls


def peak_mib() -> float | None:
    """Of host memory. `getrusage` would count the parent's, which a new process inherits."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) / 1024 if peak else None


def serve(folder: Path, module: str, options: dict[str, Any]) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # frameworks print to standard output
    job = json.loads((folder / "job.json").read_text())
    build = importlib.import_module(f"imgcls_jax.benchmark.{module}").build
    contender = build(
        job, np.load(folder / "images.npy"), np.load(folder / "labels.npy"), **options
    )
    for request in map(str.strip, sys.stdin):
        if request == "warm up":
            answer = {"seconds": seconds_each(contender.train), "count": contender.count}
        elif request == "train":
            answer = {"seconds": seconds_each(contender.train, SECONDS_A_ROUND), "peak": peak_mib()}
        elif request == "infer":
            contender.infer()
            answer = {"seconds": seconds_each(contender.infer, SECONDS_A_ROUND / 2)}
        else:
            import jax

            with jax.profiler.trace(job["trace"]):
                answer = {"seconds": seconds_each(contender.train)}
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]))
