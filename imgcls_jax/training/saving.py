"""Checkpoints and metrics.csv, written in the background while training goes on."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from imgcls_jax.run_folder import checkpoints
from imgcls_jax.run_folder.checkpoints import Progress, Row
from imgcls_jax.run_folder.reading import CHECKPOINTS, METRICS
from imgcls_jax.runtime import cluster, files
from imgcls_jax.runtime.text import csv_line

# A write takes the Python interpreter from the loop, and can take longer than an epoch.
SECONDS_BETWEEN_WRITES = 2


class Checkpoint(NamedTuple):
    weights: Any
    state: Any
    progress: Progress


class Saver:
    """Writes one checkpoint at a time. Of those that must wait, it keeps the best and latest.

    Every process calls it, but only the first writes: all have the same weights.
    """

    def __init__(self, write: Callable[[list[Checkpoint]], None]) -> None:
        self._write, self._thread = write, ThreadPoolExecutor(1)
        self._waiting: list[Checkpoint] = []
        self._under_way: Future | None = None
        self._next_write = 0.0

    def save(self, checkpoint: Checkpoint, *, urgent: bool = False) -> None:
        """Copy `checkpoint` and return. An `urgent` one waits for the write before it, and starts.

        Raises the error of an earlier write that failed.
        """

        def queue() -> None:
            self._collect(wait=urgent)
            best = checkpoint.progress.best or {}
            self._waiting = [x for x in self._waiting if x.progress.step == best.get("step")]
            weights, state = _copied((checkpoint.weights, checkpoint.state))
            self._waiting.append(Checkpoint(weights, state, checkpoint.progress))
            self.poll(now=urgent)

        cluster.on_main_process(queue)

    def poll(self, *, now: bool = False) -> None:
        """Start the next write if it is due. Call this often."""
        last = self._under_way
        is_idle = not last or (last.done() and not last.exception())
        if self._waiting and is_idle and (now or time.monotonic() >= self._next_write):
            self._next_write = time.monotonic() + SECONDS_BETWEEN_WRITES
            self._under_way, self._waiting = self._thread.submit(self._write, self._waiting), []

    def wait(self) -> None:
        """Return when everything is on the disk."""
        cluster.on_main_process(self._flush)

    def close(self) -> None:
        """`wait` without the other processes, which may have failed, and end the thread."""
        with self._thread:
            self._flush()

    def _flush(self) -> None:
        self._collect(wait=True)
        self.poll(now=True)
        self._collect(wait=True)

    def _collect(self, wait: bool) -> None:
        if self._under_way and (wait or self._under_way.done()):
            self._under_way.result()


@contextmanager
def saver(out: Path, history: list[Row]) -> Iterator[Saver]:
    """A Saver for the run in `out`, which has got as far as `history`. It ends with all written."""

    def write_metrics(history: list[Row]) -> None:
        if history:
            names = list(history[-1])  # an upgrade may have added a column since the first epoch
            rows: list[list] = [names, *([row.get(name, "") for name in names] for row in history)]
            files.write_text(out / METRICS, "".join(map(csv_line, rows)))

    def write(waiting: list[Checkpoint]) -> None:
        history = waiting[-1].progress.history
        while waiting:  # so that each copy is freed as soon as it is written
            checkpoints.write(out / CHECKPOINTS, *waiting.pop(0))
        write_metrics(history)  # only now, so that a kill never loses an epoch that it lists

    cluster.on_main_process(lambda: write_metrics(history))  # a kill may have left it behind
    with closing(Saver(write)) as background:
        yield background
        background.wait()


def _copied(tree: Any) -> Any:
    """The next step reuses the state's memory. A copy on the device costs the loop no wait."""
    leaves, structure = jax.tree.flatten(cluster.local_copy(tree))
    copies = iter(_copy([x for x in leaves if isinstance(x, jax.Array)]))
    leaves = [next(copies) if isinstance(x, jax.Array) else x for x in leaves]
    return jax.tree.unflatten(structure, leaves)


@jax.jit
def _copy(arrays: list[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(array) for array in arrays]
