"""Every device of every process, as one. With a single process, nothing here communicates."""

import json
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from imgcls_jax.errors import UserError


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


def sharding(*axes: str | None) -> NamedSharding:
    """An axis named "batch" is shared out among the devices. With none, each has a whole copy."""
    mesh = Mesh(np.array(jax.devices(jax.default_backend())), "batch")
    return NamedSharding(mesh, PartitionSpec(*axes))


def replicate(tree: Any) -> Any:
    return jax.device_put(tree, sharding())


def share_out(batch: jax.Array) -> jax.Array:
    """Inside a compiled function, split the first axis among the devices, however unevenly."""
    return jax.lax.with_sharding_constraint(batch, sharding("batch"))


def local_copy(tree: Any) -> Any:
    """Of replicated arrays, the copy that is on this process's first device."""
    return jax.tree.map(lambda x: x.addressable_data(0) if isinstance(x, jax.Array) else x, tree)


def is_leader() -> bool:
    """The one process that writes the run's files and speaks to the user."""
    return jax.process_index() == 0


def gather(array: Any) -> np.ndarray:
    """Each process's `array`, stacked. All must call this, with one shape."""
    array = np.asarray(array)
    return array[None] if jax.process_count() == 1 else process_allgather(array)


def by_leader(action: Callable[[], Any]) -> Any:
    """Do `action` once, and give every process its result, which must suit JSON, or its error."""
    if jax.process_count() == 1:
        return action()
    try:
        outcome = {"result": action()} if is_leader() else {}
    except (UserError, OSError) as error:
        outcome = {"error": str(error)}
    text = json.dumps(outcome).encode()
    padded = text.ljust(gather(len(text)).max())
    outcome = json.loads(gather(np.frombuffer(padded, np.uint8))[0].tobytes())
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["result"]


def map_shares(function: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    """`function(arange(count))`, with each process computing an equal share of the rows."""
    processes = jax.process_count()
    shares = np.resize(np.arange(count), (processes, math.ceil(count / processes)))
    return np.concatenate(gather(function(shares[jax.process_index()])))[:count]
