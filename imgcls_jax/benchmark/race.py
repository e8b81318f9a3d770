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
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from imgcls_jax import terminal
from imgcls_jax.benchmark.job import write_job
from imgcls_jax.benchmark.worker import seconds_each
from imgcls_jax.errors import UserError
from imgcls_jax.runtime import devices

# What `prepare_process` does for us, for the tuned peers.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
SHARED = {
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # compilation is one of the things measured
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # several processes share the GPU
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}


class Entry(NamedTuple):
    module: str
    options: dict[str, Any]
    environment: dict[str, str]


OURS = "imgcls-jax"
ENTRIES = {OURS: Entry("ours", {}, {}), "plain Flax": Entry("plain_flax", {}, {})}


def peer_entries(python: str) -> dict[str, Entry]:
    """Those that `python` has. bfloat16 races only on hardware that has it."""
    entries = {"Keras": Entry("with_keras", {}, {}), "PyTorch": Entry("with_torch", {}, {})}
    best = devices.resolve_precision("auto")
    for precision, compiled in dict.fromkeys([("float32", False), (best, False), (best, True)]):
        options = {"tuned": True, "bfloat16": precision == "bfloat16", "compiled": compiled}
        name = f"PyTorch tuned, {precision}" + ", compiled" * compiled
        entries[name] = Entry("with_torch", options, ALLOCATOR)
    for library in ("keras", "torch"):
        find = f"import importlib.util as u, sys; sys.exit(u.find_spec('{library}') is None)"
        if subprocess.run([python, "-c", find], check=False).returncode:
            terminal.say(f"Not racing {library}, which {python} does not have.")
            entries = {name: x for name, x in entries.items() if x.module != f"with_{library}"}
    if not entries:
        raise UserError('There is no peer to race. Run pip install -e ".[peers]".')
    if best != "float32":
        entries[f"{OURS}, float32"] = Entry("ours", {"precision": "float32"}, {})
    return entries


def race(
    script: Path, changes: dict[str, Any], rounds: int, peer_python: str | None, trace: Path | None
) -> list[dict[str, Any]]:
    """A row for each contender. With `peer_python`, Keras and PyTorch run in that interpreter."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        job = write_job(folder, script, changes, trace or folder)
        if peer_python and job["network"] is None:
            terminal.say(f"{script.stem} has no translation to Keras and PyTorch.")
        entries = ENTRIES | (peer_entries(peer_python) if peer_python and job["network"] else {})
        workers, first = {}, {}
        for name, entry in entries.items():
            terminal.say(f"{script.stem}: starting {name}")
            python = peer_python if peer_python and entry.module.startswith("with_") else None
            workers[name] = stack.enter_context(_worker(name, entry, folder, python))
            first[name] = workers[name]("warm up")
            if first[name]["count"] != first[OURS]["count"]:
                raise UserError(f"{name} has built another network than {script.stem}'s.")
        turns = [{name: ask("train") for name, ask in workers.items()} for _ in range(rounds)]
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
                "step_ms": 1000 * median / job["steps"],
                "step_ms_by_round": [1000 * seconds / job["steps"] for seconds in passes],
                "images_per_second": images / median,
                "gflops": job["flops"] * job["steps"] / median / 1e9,
                "compile_seconds": max(0, first[name]["seconds"] - median),
                "peak_host_mib": turns[-1][name]["peak"],
                "inference_images_per_second": images / inference[name],
            }
        )
    return rows


def matrix_product_ceiling() -> dict[str, float]:
    """The best GFLOP/s of a large product through XLA, by the dtype of its operands."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    multiply = partial(jnp.dot, preferred_element_type=jnp.float32)
    compiled = jax.jit(multiply, compiler_options=devices.compiler_options())

    def best(matrix: jax.Array) -> float:
        times = [
            seconds_each(lambda: compiled(matrix, matrix).block_until_ready()) for _ in range(8)
        ]
        return 2 * side**3 / min(times) / 1e9

    key = jax.random.key(0)
    return {x: best(jax.random.normal(key, (side, side), x)) for x in ("float32", "bfloat16")}


@contextmanager
def _worker(name: str, entry: Entry, folder: Path, python: str | None) -> Iterator[Any]:
    """Yield a function that sends a request and returns the answer."""
    command = [python or sys.executable, "-m", "imgcls_jax.benchmark.worker", str(folder)]
    command += [entry.module, json.dumps(entry.options)]
    environment = os.environ | SHARED | entry.environment
    if python and python != sys.executable:  # show it this package, and none of our libraries
        with suppress(FileExistsError):
            (folder / "imgcls_jax").symlink_to(Path(__file__).parents[1])
        environment["PYTHONPATH"] = str(folder)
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
