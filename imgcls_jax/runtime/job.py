"""Joining the other processes of a job."""

import os
import socket
import sys
from dataclasses import dataclass

import jax
from jax._src.distributed import global_state

from imgcls_jax.errors import UserError
from imgcls_jax.runtime.process import compile_separately


@dataclass(frozen=True)
class Job:
    """Training with several processes, on one machine or many."""

    distributed: bool = False
    """Join the other processes of this Slurm or Open MPI job."""
    coordinator: str | None = None
    """IP:PORT of process 0, to join processes that were started by hand."""
    processes: int | None = None
    """With --coordinator: how many there are."""
    process_id: int | None = None
    """With --coordinator: this one's number, from 0."""

    def join(self) -> None:
        if self == Job():
            return
        # The CPU's collectives print to standard output, which is for results.
        sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
        os.dup2(2, 1)
        # This service would catch SIGTERM, and leave it to us to ask whether one has come.
        jax.config.update("jax_enable_preemption_service", False)
        compile_separately()
        try:
            jax.distributed.initialize(
                self.coordinator,
                self.processes,
                self.process_id,
                coordinator_bind_address=self.coordinator,  # and not every network that it is on
                shutdown_timeout_seconds=20,  # how long one that has failed waits for the others
            )
        except ValueError as error:
            raise UserError(
                "Found no job to join. Start one with srun or mpirun, or give --coordinator, "
                f"--processes and --process-id. JAX says: {error}"
            ) from error
        except RuntimeError as error:
            raise UserError(f"Could not join the job. JAX says: {error}") from error
        _take_own_gpu()


def _take_own_gpu() -> None:
    """Processes that see the same GPUs take one each. JAX does so only under a launcher."""
    # Through the coordinator, since `gather` would start the devices that are being chosen.
    store, me = global_state.client, global_state.process_id
    assert store
    mine = ascii([socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")])
    store.key_value_set(f"imgcls/gpus/{me}", mine)
    sharers = [
        process
        for process in range(global_state.num_processes)
        if store.blocking_key_value_get(f"imgcls/gpus/{process}", 300_000) == mine
    ]
    if len(sharers) > 1 and jax.config.values["jax_cuda_visible_devices"] == "all":
        jax.config.update("jax_cuda_visible_devices", str(sharers.index(me)))
