"""orbax checkpoints, in folders named by step. The best and the latest are kept.

Each has "weights" (the model as it is scored), "training" (what a resume needs), and in its
metadata the Progress so far. All three land together or not at all.
"""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cache, reduce
from pathlib import Path
from typing import Any

import google_crc32c
import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from imgcls_jax.errors import UserError

Row = dict[str, float]


@dataclass(frozen=True)
class Progress:
    step: int = 0
    history: list[Row] = field(default_factory=list)  # a row an epoch
    best: Row | None = None
    probe: list[list[float]] = field(default_factory=list)  # logits of a few training images
    code: dict[str, str] | None = None  # the step's fingerprint
    sums: dict[str, float] | None = None  # of an epoch that is not finished
    seconds: float = 0  # likewise


@contextmanager
def writer(folder: Path) -> Iterator[Callable[..., None]]:
    """Yield `save(weights, state, progress, wait)`, which can write in the background."""
    keep = ocp.training.preservation_policies
    best = keep.BestN(n=1, get_metric_fn=lambda metrics: metrics["step_if_best"])
    root, context = real_path(folder), ocp.Context()
    # orbax finds the parts of its faster layout by a pattern in which brackets are not escaped.
    context.array.saving.use_ocdbt = "[" not in str(root)
    with _writing(folder):
        checkpointer = ocp.training.Checkpointer(
            root,
            context=context,
            preservation_policy=keep.AnyPreservationPolicy([keep.LatestN(n=1), best]),
            cleanup_tmp_directories=True,
        )
    under_way: list[Any] = []

    def finish() -> None:
        if under_way:  # a save holds a thread and open files until its result is asked for
            under_way.pop().result()

    def save(weights: Any, state: Any, progress: Progress, wait: bool) -> None:
        # Host arrays belong to no device, so they open on any.
        parts = jax.tree.map(_to_host, {"weights": weights, "training": _by_path(state)})
        is_best = progress.best and progress.best["step"] == progress.step
        checksums = {name: _checksum(part) for name, part in parts.items()}
        with _writing(folder):
            finish()
            response = checkpointer.save_checkpointables_async(
                progress.step,
                parts,
                force=True,  # orbax has its own policy of when to save
                metrics={"step_if_best": progress.step if is_best else 0},
                custom_metadata=vars(progress) | {"checksums": checksums},
            )
            under_way.append(response)
            if wait:
                finish()

    try:
        yield save
    finally:
        with _writing(folder), closing(checkpointer):
            finish()


def read_progress(folder: Path) -> Progress | None:
    """As of the latest checkpoint, if there is one."""
    if not (steps := _steps(folder)):
        return None
    with _reading(folder, steps[-1]) as path:
        notes = _notes(path) | {"step": steps[-1]}
        notes.pop("checksums", None)
        return Progress(**notes)


def load_weights(folder: Path, step: int) -> dict[str, Any]:
    return _load(folder, step, "weights")


def load_state(folder: Path, step: int, like: Any) -> Any:
    saved, wanted = _load(folder, step, "training"), _by_path(like)
    if jax.tree.map(np.shape, saved) != jax.tree.map(lambda x: _to_host(x).shape, wanted):
        raise UserError("Cannot resume: the model or optimizer now has other arrays. Put it back.")
    leaves = [
        jax.random.wrap_key_data(saved[path], impl=jax.random.key_impl(x))
        if _is_key(x)
        else saved[path]
        for path, x in wanted.items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _load(folder: Path, step: int, name: str) -> Any:
    with _reading(folder, step) as path:
        part = ocp.load(path, checkpointable_name=name)
        checksums = _notes(path).get("checksums")  # format 1 has none
        if checksums and checksums[name] != _checksum(part):
            raise ValueError(f"the checksum of {name} is wrong")
        return part


def _notes(path: Path) -> Any:
    if not (notes := ocp.checkpointables_metadata(path).custom_metadata):
        raise ValueError("its metadata is unreadable")  # which orbax only logs
    return notes


def _steps(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def real_path(folder: Path) -> Path:
    """With link/.. or a backslash in a path, orbax writes arrays that it cannot find again."""
    if "\\" in str(real := folder.resolve()):
        raise UserError(f"A run cannot be kept under a name with a backslash: {real}.")
    return real


def _checksum(tree: Any) -> int:
    """orbax would read a flipped bit as another weight."""
    return reduce(google_crc32c.extend, (np.asarray(x).tobytes() for x in jax.tree.leaves(tree)), 0)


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
    _hush_orbax()
    path = real_path(folder) / str(step)
    try:
        yield path
    except Exception as error:  # orbax and tensorstore raise many kinds, bare Exception among them
        if max(_steps(folder), default=0) > step and not path.exists():
            raise UserError(f"{path} is gone. If the run is still training, try again.") from error
        earlier = [other for other in _steps(folder) if other < step]
        fallback = f", or move it away to go back to step {earlier[-1]}" if earlier else ""
        message = f"The checkpoint {path} is damaged. Restore it from a copy{fallback}."
        raise UserError(message) from error


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    _hush_orbax()
    try:
        yield
    except Exception as error:
        is_full = re.search("No space left|[Qq]uota exceeded", str(error))
        cause = "the disk is full" if is_full else str(error).partition("\n")[0][:200]
        raise UserError(
            f"Could not write a checkpoint in {folder}: {cause}.\n"
            "The earlier ones are unharmed. Mend that, then add --resume."
        ) from error


@cache
def _hush_orbax() -> None:
    """It logs a thousand lines of tracebacks for a failure that it then raises."""
    logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname)
    show = sys.unraisablehook
    # The writes that were still under way complain that their event loop has gone.
    sys.unraisablehook = lambda x: None if "loop is closed" in str(x.exc_value) else show(x)
