"""Every device of every process, as one. With a single process, nothing here communicates."""

import json
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from imgcls_jax.errors import UserError
from imgcls_jax.runtime import devices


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
