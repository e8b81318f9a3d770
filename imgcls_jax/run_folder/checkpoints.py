"""orbax checkpoints, in folders named by step. The best and the latest are kept.

Each has "weights" (the model as it is scored), "training" (what a resume needs), and in its
metadata the Progress so far. All three land together or not at all.
"""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cache, reduce
from itertools import chain
from pathlib import Path
from typing import Any

import google_crc32c
import jax
import numpy as np
from orbax.checkpoint import v1 as ocp
from orbax.checkpoint._src.serialization import tensorstore_utils

from imgcls_jax.errors import UserError
from imgcls_jax.run_folder import schemas
from imgcls_jax.runtime import files

ORBAX_MARK = "_CHECKPOINT_METADATA"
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
    split: str | None = None  # a digest of the split.json that it was trained by


def write(folder: Path, weights: Any, state: Any, progress: Progress) -> None:
    """Add a checkpoint, and once it is on the disk, remove all but the best and the latest.

    One process calls this.
    """
    # Host arrays belong to no device, so they open on any.
    parts = jax.tree.map(to_host, {"weights": weights, "training": _by_path(state)})
    notes = vars(progress) | {"checksums": {name: checksum(part) for name, part in parts.items()}}
    root, context = real_path(folder), _context()
    # orbax finds the parts of its faster layout by a pattern in which brackets are not escaped.
    context.array.saving.use_ocdbt = "[" not in str(root)
    with _writing(folder), files.lock_directory(root):
        if not files.has_locks(root):
            _write_without_locks()
        # orbax's plain save function would wait for every process, whatever the context says.
        with (
            files.atomic(root / str(progress.step)) as draft,
            closing(ocp.training.Checkpointer(draft.parent, context=context)) as writer,
        ):
            writer.save_checkpointables(progress.step, parts, force=True, custom_metadata=notes)
        for step in set(steps(root)) - {progress.step, (progress.best or {}).get("step")}:
            if (root / str(step) / ORBAX_MARK).exists():
                files.remove_whole(root / str(step))


def _context() -> Any:
    """By default, orbax waits for every process of a job to make the same call."""
    context, me = ocp.Context(), jax.process_index()
    context.multiprocessing.primary_host, context.multiprocessing.active_processes = me, {me}
    return context


def _write_without_locks() -> None:
    """orbax has no option for this. It is safe, since each file has one writer."""
    for settings in (
        tensorstore_utils._BASE_TS_CONTEXT,
        tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT,
    ):
        settings["file_io_locking"] = {"mode": "none"}  # type: ignore[dict-item]


def read_progress(folder: Path) -> Progress | None:
    """As of the latest checkpoint, if there is one."""
    if not (saved := steps(folder)):
        return None
    with _reading(folder, saved[-1]) as path:
        notes = _notes(path) | {"step": saved[-1]}
        notes.pop("checksums", None)
        progress = Progress(**files.validated(notes, Progress, path))
        if progress.best and progress.best not in progress.history:
            raise ValueError("its best epoch is not one of its epochs")
        return progress


def load_weights(folder: Path, step: int) -> dict[str, Any]:
    return _load(folder, step, "weights")


def load_state(folder: Path, step: int, like: Any) -> Any:
    saved, wanted = _load(folder, step, "training"), _by_path(like)
    if jax.tree.map(np.shape, saved) != jax.tree.map(lambda x: to_host(x).shape, wanted):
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
        if checksums and checksums[name] != checksum(part):
            raise ValueError(f"the checksum of {name} is wrong")
        return part


def _notes(path: Path) -> Any:
    if not (notes := ocp.checkpointables_metadata(path).custom_metadata):
        raise ValueError("its metadata is unreadable")  # which orbax only logs
    return files.validated(notes, schemas.Notes, path)


def steps(folder: Path) -> list[int]:
    """Of the checkpoints. A folder that may not be read is an error, and not an empty one."""
    try:
        names = [path.name for path in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except PermissionError:
        raise _denied(folder) from None
    return sorted(int(name) for name in names if re.fullmatch("[1-9][0-9]*", name))


def _denied(path: Path) -> UserError:
    return UserError(f"You lack the permission to read {path}. Ask its owner to run chmod -R +rX.")


def real_path(folder: Path) -> Path:
    """With link/.. or a backslash in a path, orbax writes arrays that it cannot find again."""
    if "\\" in str(real := folder.resolve()):
        raise UserError(f"A run cannot be kept under a name with a backslash: {real}.")
    return real


def checksum(tree: Any) -> int:
    """orbax would read a flipped bit as another weight."""
    return reduce(google_crc32c.extend, (np.asarray(x).tobytes() for x in jax.tree.leaves(tree)), 0)


def to_host(array: jax.Array) -> np.ndarray:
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
        with _context():
            yield path
    except MemoryError:
        raise
    except Exception as error:  # orbax and tensorstore raise many kinds, bare Exception among them
        unreadable = (x for x in chain([path], path.rglob("*")) if not _is_readable(x))
        if max(steps(folder), default=0) > step and not path.exists():
            raise UserError(f"{path} is gone. If the run is still training, try again.") from error
        if isinstance(error, PermissionError) or next(unreadable, None):
            raise _denied(path) from error
        earlier = [other for other in steps(folder) if other < step]
        fallback = f", or move it away to go back to step {earlier[-1]}" if earlier else ""
        message = f"The checkpoint {path} is damaged. Restore it from a copy{fallback}."
        raise UserError(message) from error


def _is_readable(path: Path) -> bool:
    wanted = os.R_OK | os.X_OK * os.path.isdir(path)  # noqa: PTH112 (it never raises)
    return os.access(path, wanted, effective_ids=True)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    _hush_orbax()
    try:
        with _without_closed_loop_errors():
            yield
    except Exception as error:
        is_full = re.search("No space left|[Qq]uota exceeded|too full", str(error))
        cause = "the disk is full" if is_full else str(error).partition("\n")[0][:200]
        raise UserError(
            f"Could not write a checkpoint in {folder}: {cause}.\n"
            "The earlier ones are unharmed. Mend that, then add --resume."
        ) from error


@cache
def _hush_orbax() -> None:
    """It logs a thousand lines of tracebacks for a failure that it then raises."""
    logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname)


@contextmanager
def _without_closed_loop_errors() -> Iterator[None]:
    """When a write fails, each of its unfinished parts reports that its event loop has gone.

    They do so from other threads and at any later time, so only a failure leaves the hook in place.
    """
    show = sys.unraisablehook
    sys.unraisablehook = lambda x: None if "loop is closed" in str(x.exc_value) else show(x)
    yield
    sys.unraisablehook = show
