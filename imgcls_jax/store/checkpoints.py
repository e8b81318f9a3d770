"""orbax checkpoints, in folders named by step. The best and the latest are kept.

Each has "weights" (the model as it is scored), "training" (what a resume needs), and in its
metadata the Progress so far. All three land together or not at all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from imgcls_jax.errors import UserError

Row = dict[str, float]


class Progress(NamedTuple):
    history: list[Row]  # a row an epoch
    best: Row
    probe: list[list[float]]  # logits of a few images, by which a resume knows that it is one model


def open_writer(folder: Path) -> ocp.training.Checkpointer:
    keep = ocp.training.preservation_policies
    best = keep.BestN(n=1, get_metric_fn=lambda metrics: metrics["step_if_best"])
    return ocp.training.Checkpointer(
        folder.absolute(),
        preservation_policy=keep.AnyPreservationPolicy([keep.LatestN(n=1), best]),
        cleanup_tmp_directories=True,
    )


def save(writer: ocp.training.Checkpointer, weights: Any, state: Any, progress: Progress) -> None:
    """Start writing in the background, from host arrays that belong to no device."""
    step = int(state.step)
    writer.save_checkpointables_async(
        step,
        jax.tree.map(_to_host, {"weights": weights, "training": _by_path(state)}),
        force=True,  # or orbax skips this save if the last is still being written
        metrics={"step_if_best": step if progress.best["step"] == step else 0},
        custom_metadata=progress._asdict(),
    )


def read_progress(folder: Path) -> Progress | None:
    """As of the latest checkpoint, if there is one."""
    steps = [int(path.name) for path in folder.glob("*") if path.name.isdecimal()]
    if not steps:
        return None
    with _reading(folder, max(steps)) as path:
        notes: Any = ocp.checkpointables_metadata(path).custom_metadata
        return Progress(**notes)


def load_weights(folder: Path, step: int) -> dict[str, Any]:
    with _reading(folder, step) as path:
        return ocp.load(path, checkpointable_name="weights")


def load_state(folder: Path, step: int, like: Any) -> Any:
    with _reading(folder, step) as path:
        saved = ocp.load(path, checkpointable_name="training")
    wanted = _by_path(like)
    if jax.tree.map(np.shape, saved) != jax.tree.map(lambda x: _to_host(x).shape, wanted):
        raise UserError("Cannot resume: the model or optimizer now has other arrays. Put it back.")
    leaves = [
        jax.random.wrap_key_data(saved[path], impl=jax.random.key_impl(x))
        if _is_key(x)
        else saved[path]
        for path, x in wanted.items()
    ]
    return jax.device_put(jax.tree.unflatten(jax.tree.structure(like), leaves))


def _to_host(array: jax.Array) -> np.ndarray:
    return np.asarray(jax.random.key_data(array) if _is_key(array) else array)


def _is_key(array: jax.Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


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
