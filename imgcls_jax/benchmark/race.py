"""Timing contenders side by side. They take turns, so that a noisy minute hits all alike."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from imgcls_jax.benchmark.entries import OURS, Entry
from imgcls_jax.benchmark.job import write_job
from imgcls_jax.benchmark.worker import seconds_each
from imgcls_jax.errors import UserError
from imgcls_jax.runtime import compiling, devices, terminal

SHARED = {
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # compilation is one of the things measured
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # several processes share the GPU
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "KERAS_BACKEND": "tensorflow",
}


def one_gpu() -> dict[str, str]:
    """The environment in which a process sees only the first of the GPUs that this one sees."""
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


def only_the_benchmark(scratch: Path) -> dict[str, str]:
    """The environment in which another Python imports this package without our libraries."""
    with suppress(FileExistsError):
        (scratch / "imgcls_jax").mkdir(parents=True)
        (scratch / "imgcls_jax/benchmark").symlink_to(Path(__file__).parent)
    return {"PYTHONPATH": str(scratch), "PYTHONSAFEPATH": "1"}  # nor from the working folder


def race(
    script: Path,
    changes: dict[str, Any],
    rounds: int,
    entries: dict[str, Entry],
    trace: Path | None = None,
) -> list[dict[str, Any]]:
    """A row for each of `entries`, of which ours is one. All must compute on the same device."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        job = write_job(folder, script, changes, trace or folder)
        if job["has_own_step"]:  # the others would take a plain step, which is other work
            terminal.say(f"{script.stem} has an objective or --accumulate, so it is timed alone.")
            entries = {name: x for name, x in entries.items() if x.module == "ours"}
        elif job["network"] is None and any(x.python for x in entries.values()):
            terminal.say(f"{script.stem} has no translation to Keras and PyTorch.")
            entries = {name: x for name, x in entries.items() if not x.python}
        elif job["network"] and job["network"]["is_only_in_torch"]:
            entries = {name: x for name, x in entries.items() if x.module != "with_keras"}
        # They load together, and nothing is timed until the last is ready.
        workers = {x: stack.enter_context(_worker(x, entries[x], folder)) for x in entries}
        described = {name: ask("describe") for name, ask in workers.items()}
        check_alike(described)
        first = {}
        for name, ask in workers.items():
            terminal.say(f"{script.stem}: warming up {name}")
            first[name] = ask("warm up")
        turns = [{name: ask("train") for name, ask in workers.items()} for _ in range(rounds)]
        memory = {name: ask("memory") for name, ask in workers.items()}
        inference = {name: ask("infer")["seconds"] for name, ask in workers.items()}
        if trace:
            workers[OURS]("trace")

    rows = []
    images = job["steps"] * job["batch_size"]
    for name in entries:
        passes = [turn[name]["seconds"] for turn in turns]
        median = statistics.median(passes)
        rows.append(
            {
                "contender": name,
                "device": described[name]["device"],
                "step_ms": 1000 * median / job["steps"],
                "step_ms_by_round": [1000 * seconds / job["steps"] for seconds in passes],
                "images_per_second": images / median,
                "gflops": job["flops"] * job["steps"] / median / 1e9,
                "compile_seconds": max(0, first[name]["seconds"] - median),
                **memory[name],
                "inference_images_per_second": images / inference[name],
            }
        )
    return rows


def check_alike(described: dict[str, dict[str, Any]]) -> None:
    """Refuse a race in which a contender has another network or device than ours."""
    ours = described[OURS]
    for name, other in described.items():
        if other["count"] != ours["count"]:
            raise UserError(f"{name} has built another network than {OURS}.")
        if other["device"] != ours["device"]:
            raise UserError(
                f"{name} computes on {other['device']} but {OURS} on {ours['device']}, so the race "
                "would not be fair. Install both for the GPU, or set CUDA_VISIBLE_DEVICES= to race "
                "on the CPU."
            )


def matrix_product_ceiling() -> dict[str, float]:
    """The best GFLOP/s of a large product through XLA, by the dtype of its operands."""
    side = 2048 if devices.target().is_cpu else 8192
    multiply = partial(jnp.dot, preferred_element_type=jnp.float32)

    def best(dtype: Any) -> float:
        matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
        compiled = compiling.jit(multiply, dtype)
        times = [
            seconds_each(lambda: compiled(matrix, matrix).block_until_ready()) for _ in range(8)
        ]
        return 2 * side**3 / min(times) / 1e9

    return {dtype: best(dtype) for dtype in ("float32", "bfloat16")}


@contextmanager
def _worker(name: str, entry: Entry, folder: Path) -> Iterator[Any]:
    """Yield a function that sends a request and returns the answer."""
    command = [entry.python or sys.executable, "-m", "imgcls_jax.benchmark.worker", str(folder)]
    command += [entry.module, json.dumps(entry.options)]
    environment = os.environ | SHARED | one_gpu() | entry.environment
    if entry.python not in (None, sys.executable):
        environment |= only_the_benchmark(folder)
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, env=environment, bufsize=0
        ) as process,
    ):

        def ask(request: str) -> dict[str, Any]:
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(f"{request}\n".encode())
            if answer := process.stdout.readline():
                return json.loads(answer)
            log.seek(0)
            reason = (log.read().strip() or "it was killed").splitlines()[-1]
            advice = ' Run pip install -e ".[peers]".' * ("ModuleNotFoundError" in reason)
            raise UserError(f"{name} failed: {reason}.{advice}")

        try:
            yield ask
        finally:
            process.kill()
