"""Runs the training step over the batches of one epoch, and keeps the devices busy."""

import time
from collections.abc import Callable
from contextlib import closing

import jax
import numpy as np

from imgcls_jax.errors import NotFinite
from imgcls_jax.runtime import cluster, devices, process
from imgcls_jax.training.loader import choose_loader
from imgcls_jax.training.multi_step import Data, MultiStep, Totals
from imgcls_jax.training.state import TrainState
from imgcls_jax.training.trainer import Trainer

SECONDS_PER_CALL = 0.5  # long enough to hide dispatch, short enough for the progress bar and Ctrl-C
LARGE_SCRATCH = 2**26  # bytes. On a CPU, each call that waits in the queue holds its own.
STATE_COPIES = 4  # the weights' gradients, and checkpoints that wait to be written

Sums = dict[str, float]


class EpochRunner:
    """Runs a trainer's steps on all devices, as many to a compiled call as keep their speed."""

    def __init__(self, trainer: Trainer, state: TrainState) -> None:
        self.trainer, self.calls = trainer, MultiStep(trainer, state)
        state_bytes = sum(array.nbytes for array in jax.tree.leaves(state))
        self._reserved_bytes = self.calls.scratch_bytes + STATE_COPIES * state_bytes
        self._steps_per_call = self.calls.length or 1
        self.loader = choose_loader(
            trainer.read, len(trainer.labels), trainer.order(0), self.room(), self._steps_per_call
        )
        self._labels = cluster.replicate(trainer.labels)
        self._take_steps = self.calls.compiled(self.loader.pick)
        self._is_compiled = False
        self._queues = devices.target().accelerator or self.calls.scratch_bytes < LARGE_SCRATCH

    def room(self) -> int:
        """How many more bytes of images may stay on a device, with enough left over to train."""
        return devices.bytes_free_for_data(self._reserved_bytes)

    def run_epoch(
        self,
        state: TrainState,
        sums: Sums | None = None,
        should_pause: Callable[[int], bool] = lambda steps_done: False,
    ) -> tuple[TrainState, Sums]:
        """Train to the end of the epoch, or until any process's `should_pause`.

        Returns the new state and the epoch's sums so far. After a pause, pass both back in.
        """
        step = int(state.step)
        epoch, position = divmod(step, self.trainer.steps_per_epoch)
        order = self.trainer.order(epoch)
        so_far = jax.tree.map(np.float32, dict.fromkeys(self.calls.names, 0.0) | (sums or {}))
        totals, placed_order = cluster.replicate(((so_far, np.int32(0)), order))
        totals, count, clock = Totals(*totals), 0, time.perf_counter()
        with closing(self.loader.chunks(order, position)) as chunks:
            stop, paused = position, False
            while position < len(order) and not paused:
                if position == stop:
                    images, stop = next(chunks)
                previous, previous_count = totals, count
                # Calls of a fixed length start at the same steps, wherever a run has resumed.
                late = position % (self.calls.length or 1)
                count = min(self._steps_per_call - late, stop - position)
                data = Data(images, self._labels, placed_order)
                state, totals = self._take_steps(state, totals, data, count)
                if not self._is_compiled:
                    self._is_compiled = True
                    process.release_free_memory()
                # Wait only for the call before this one, so that the device always has work queued,
                # unless a second call would hold too much memory.
                if not self._queues:
                    previous, previous_count = totals, count
                _check_finite(previous)
                started, clock = clock, time.perf_counter()
                paused = self._agree(previous_count / (clock - started), should_pause(step))
                step, position = step + count, position + count
        totals = jax.device_get(totals)
        _check_finite(totals)
        return state, jax.tree.map(float, totals.sums)

    def means(self, sums: Sums) -> dict[str, float]:
        """Over a whole epoch."""
        means = {name: total / sums["images"] for name, total in sums.items() if name != "images"}
        return means | {"gradient_norm": sums["gradient_norm"] / self.calls.norms_per_epoch}

    def _agree(self, steps_per_second: float, pause: bool) -> bool:
        """Settle the next call's length, and whether to pause. All processes must do the same."""
        steps = self._steps_per_call
        if self.calls.length is None and steps_per_second:
            most = min(4 * steps, self.trainer.steps_per_epoch)
            steps = max(1, min(int(SECONDS_PER_CALL * steps_per_second), most))
        self._steps_per_call, goes_on = cluster.gather([steps, not pause]).min(0).tolist()
        return not goes_on


def _check_finite(totals: Totals) -> None:
    if failed_step := int(totals.failed_step):
        raise NotFinite("The loss", failed_step)
