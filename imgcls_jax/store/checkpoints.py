"""orbax checkpoints, in folders named by step. The best and the latest are kept.

Each has "weights" (the model as it is scored), "training" (what a resume needs), and in its
metadata the rows of metrics.csv so far. All three land together or not at all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from imgcls_jax.errors import UserError

Row = dict[str, float]


def open_writer(folder: Path) -> ocp.training.Checkpointer:
    keep = ocp.training.preservation_policies
    best = keep.BestN(n=1, get_metric_fn=lambda metrics: metrics["step_if_best"])
    return ocp.training.Checkpointer(
        folder.absolute(),
        preservation_policy=keep.AnyPreservationPolicy([keep.LatestN(n=1), best]),
        cleanup_tmp_directories=True,
    )


def save(
    writer: ocp.training.Checkpointer, weights: Any, state: Any, history: list[Row], best: Row
) -> None:
    """Start writing in the background, from host copies that belong to no device."""
    step = int(state.step)
    arrays = {"weights": weights, "training": _by_path(state)}
    writer.save_checkpointables_async(
        step,
        jax.tree.map(np.array, arrays),
        force=True,  # or orbax skips this save if the last is still being written
        metrics={"step_if_best": step if best is history[-1] else 0},
        custom_metadata={"history": history, "best": best},
    )


def read_progress(folder: Path) -> tuple[list[Row], Row | None]:
    """The rows up to the latest checkpoint, and the row of the best."""
    steps = [int(path.name) for path in folder.glob("*") if path.name.isdecimal()]
    if not steps:
        return [], None
    with _reading(folder, max(steps)) as path:
        notes: Any = ocp.checkpointables_metadata(path).custom_metadata
        return notes["history"], notes["best"]


def load_weights(folder: Path, step: int) -> dict[str, Any]:
    with _reading(folder, step) as path:
        return ocp.load(path, checkpointable_name="weights")


def load_state(folder: Path, step: int, like: Any) -> Any:
    with _reading(folder, step) as path:
        saved = ocp.load(path, checkpointable_name="training")
    wanted = _by_path(like)
    if jax.tree.map(np.shape, saved) != jax.tree.map(np.shape, wanted):
        raise UserError("The model or optimizer has other arrays than the saved run's. Start anew.")
    leaves = [saved[path] for path in wanted]
    return jax.device_put(jax.tree.unflatten(jax.tree.structure(like), leaves))


def _by_path(tree: Any) -> dict[str, Any]:
    """A flat dict, because optax's own containers would come back as other types."""
    pairs = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator=":"): leaf for path, leaf in pairs}


@contextmanager
def _reading(folder: Path, step: int) -> Iterator[Path]:
    path = folder.absolute() / str(step)
    try:
        yield path
    except Exception as error:  # orbax and tensorstore raise many kinds, bare Exception among them
        raise UserError(f"The checkpoint {path} is damaged. Restore it from a copy.") from error
