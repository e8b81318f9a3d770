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
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

SECONDS_PER_ROUND = 1.0

Clock = Callable[[], float]


@dataclass(frozen=True)
class Contender:
    """`train` and `infer` go once through the job's images, and return when the device is done.

    `infer` takes a batch size. It goes from the host's images to the host's logits in true float32,
    without TensorFloat-32, because that is how a run is scored.
    """

    train: Callable[[], object]
    infer: Callable[[int], object]
    count: int  # of parameters, to prove that all contenders have the same network
    device: str  # "cpu", or the name of the card that holds the weights
    peak_device_bytes: Callable[[], int | None]  # None on a CPU
    clock: Clock = time.perf_counter  # which may leave out waits that a long run would not have


def seconds_each(
    function: Callable[[], object], at_least: float = 0, clock: Clock = time.perf_counter
) -> float:
    started, calls = clock(), 0
    while not calls or clock() - started < at_least:
        function()
        calls += 1
    return (clock() - started) / calls


def peak_mib() -> float | None:
    """Of host memory. `getrusage` would count the parent's, which a new process inherits."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) / 1024 if peak else None


def _seconds_when_warm(function: Callable[[], object], clock: Clock) -> float:
    function()
    return seconds_each(function, SECONDS_PER_ROUND / 2, clock)


def serve(folder: Path, module: str, options: dict[str, Any]) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # frameworks print to standard output
    job = json.loads((folder / "job.json").read_text())
    build = importlib.import_module(f"imgcls_jax.benchmark.{module}").build
    contender = build(
        job, np.load(folder / "images.npy"), np.load(folder / "labels.npy"), **options
    )
    for request in map(str.strip, sys.stdin):
        answer: dict[str, Any]
        if request == "describe":
            answer = {"count": contender.count, "device": contender.device}
        elif request == "warm up":
            answer = {"seconds": seconds_each(contender.train, 0, contender.clock)}
        elif request == "train":
            answer = {"seconds": seconds_each(contender.train, SECONDS_PER_ROUND, contender.clock)}
        elif request == "memory":
            peak = contender.peak_device_bytes()
            answer = {"peak_host_mib": peak_mib(), "peak_device_mib": peak and peak / 2**20}
        elif request == "infer":
            passes = [partial(contender.infer, size) for size in job["inference_batch_sizes"]]
            answer = {"seconds": min(_seconds_when_warm(x, contender.clock) for x in passes)}
        else:
            import jax

            with jax.profiler.trace(job["trace"]):
                answer = {"seconds": seconds_each(contender.train)}
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]))
