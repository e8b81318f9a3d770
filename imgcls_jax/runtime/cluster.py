"""Every device of every process, as one. With a single process, nothing here communicates."""

import json
import math
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from imgcls_jax.errors import UserError
from imgcls_jax.runtime import devices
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


def sharding(*axes: str | None) -> NamedSharding:
    """An axis named "batch" is shared out among the devices. With none, each has a whole copy."""
    mesh = Mesh(np.array(devices.target().devices), "batch")
    return NamedSharding(mesh, PartitionSpec(*axes))


def replicate(tree: Any) -> Any:
    return jax.device_put(tree, sharding())


def shard_batch(batch: jax.Array) -> jax.Array:
    """Inside a compiled function, split the first axis among the devices, however unevenly."""
    return jax.lax.with_sharding_constraint(batch, sharding("batch"))


def local_copy(tree: Any) -> Any:
    """Of replicated arrays, the copy that is on this process's first device."""
    return jax.tree.map(lambda x: x.addressable_data(0) if isinstance(x, jax.Array) else x, tree)


def is_main_process() -> bool:
    """The one process that writes the run's files and speaks to the user."""
    return jax.process_index() == 0


def gather(array: Any) -> np.ndarray:
    """Each process's `array`, stacked. All must call this, with one shape."""
    array = np.asarray(array)
    return array[None] if jax.process_count() == 1 else process_allgather(array)


def on_main_process(action: Callable[[], Any]) -> Any:
    """Do `action` once, and give every process its result, which must suit JSON, or its error."""
    if jax.process_count() == 1:
        return action()
    try:
        outcome = {"result": action()} if is_main_process() else {}
    except (UserError, OSError) as error:
        outcome = {"error": str(error)}
    text = json.dumps(outcome).encode()
    padded = text.ljust(gather(len(text)).max())
    outcome = json.loads(gather(np.frombuffer(padded, np.uint8))[0].tobytes())
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["result"]


def process_shard(count: int) -> np.ndarray:
    """This process's part of `arange(count)`. The last is filled up, so that all are as long."""
    processes = jax.process_count()
    shares = np.resize(np.arange(count), (processes, math.ceil(count / processes)))
    return shares[jax.process_index()]


def gather_shards(rows: np.ndarray, count: int) -> np.ndarray:
    """All `count` rows, from each process's rows for its `process_shard`."""
    return np.concatenate(gather(rows))[:count]
