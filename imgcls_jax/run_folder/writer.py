"""Starting a run folder, or taking up one that exists."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from signal import SIGINT
from typing import Any

from imgcls_jax.data.record import SPLIT, Record
from imgcls_jax.errors import Interrupted, UserError
from imgcls_jax.inference.graph import Graph
from imgcls_jax.run_folder import checkpoints, held_out
from imgcls_jax.run_folder.reading import (
    CHECKPOINTS,
    CONFIG,
    GRAPH,
    METRICS,
    RESULT,
    WRAPPED_GRAPH,
    read_config,
    runs_inside,
)
from imgcls_jax.runtime import cluster, files, outputs, terminal

LOG, REPORT = "log.txt", "report.html"
# Any other file is replaced whole, which follows no link.
WRITTEN_INTO = (
    LOG,
    CHECKPOINTS,
    "figures",
    "tensorboard",
    files.LOCK,
    f"{CHECKPOINTS}/{files.LOCK}",
)


@contextmanager
def claim(out: str | Path | None, name: str, resume: bool) -> Iterator[Path]:
    """The run's folder, for this job alone.

    It is marked before any data is read, so that a run killed that early can also be resumed.
    Ctrl-C becomes `Interrupted` once the folder has something to resume.
    """
    out = None if out is None else Path(out).expanduser()
    with ExitStack() as stack:
        folder = Path(cluster.on_main_process(lambda: str(_claim(out, name, resume, stack))))
        try:
            yield folder
        except KeyboardInterrupt as stop:
            if (folder / CONFIG).exists() or runs_inside(folder):
                raise Interrupted(folder, getattr(stop, "signal", SIGINT)) from None
            raise


def _claim(out: Path | None, name: str, resume: bool, stack: ExitStack) -> Path:
    checkpoints.real_path(out or Path("runs", name))  # refuses a bad one before any work is done
    exists = bool(out and any(os.path.lexists(out / mark) for mark in (CONFIG, files.LOCK)))
    if resume and out is None:
        raise UserError("--resume needs --out RUN, the folder of the run to continue.")
    if out and (resume or exists):
        _check_ours(out, resume)
    else:
        out = stack.enter_context(outputs.new_folder(out, name))
    try:
        (out / files.LOCK).touch(exist_ok=resume or exists)  # even without locks, one run wins
        stack.enter_context(files.lock_directory(out, wait=False))
    except (FileExistsError, BlockingIOError):
        raise UserError(f"Another process is training {out}. Stop it first.") from None
    if not resume and has_trained(out):  # it did so while we waited
        raise UserError(f"{out} already exists. Choose another --out, or add --resume.")
    if not resume:
        stack.callback(_unmark_if_unused, out)
    return out


def _check_ours(out: Path, resume: bool) -> None:
    """A run that never saved a checkpoint has nothing to lose, so it may simply start again."""
    is_marked = (out / files.LOCK).exists()
    if not resume and not (is_marked and not has_trained(out) and files.has_locks(out)):
        raise UserError(f"{out} already exists. Choose another --out, or add --resume.")
    if not (out / CONFIG).exists() and checkpoints.steps(out / CHECKPOINTS):
        raise UserError(f"{out} has checkpoints, but no {CONFIG}. Restore that from a copy.")
    if (out / CONFIG).exists() or not is_marked:
        read_config(out)
    for path in (
        *(out / name for name in WRITTEN_INTO),
        *(x.parent for x in out.glob(f"*/{CONFIG}")),
    ):
        if path.is_symlink():
            raise UserError(
                f"{path} is a link, which a run does not write through. Put the real one there."
            )


def has_trained(folder: Path) -> bool:
    """Whether it, or a run inside it, has or once had a checkpoint."""
    return any(
        checkpoints.steps(run / CHECKPOINTS) or (run / RESULT).exists() or (run / METRICS).exists()
        for run in (folder, *runs_inside(folder))
    )


def _unmark_if_unused(folder: Path) -> None:
    if [path.name for path in folder.iterdir()] == [files.LOCK]:
        (folder / files.LOCK).unlink()


def begin(
    folder: Path, config: dict[str, Any], record: Record, graph: Graph, script: Path | None
) -> None:
    """Write down what a run is, before its first step."""
    if not (folder / CONFIG).exists() and runs_inside(folder):
        raise UserError(f"{folder} holds several runs. Resume it with its --seeds or --folds.")
    delete_old_result(folder)
    (folder / METRICS).unlink(missing_ok=True)
    files.write_json(folder / SPLIT, record, indent=None)
    if script:
        files.write_bytes(folder / "script.py", script.read_bytes())
    _write_graph(folder, graph)
    files.write_json(folder / CONFIG, config)


def refresh_artifacts(folder: Path, config: dict[str, Any], graph: Graph) -> None:
    """Once nothing can refuse a resume: the run's graph, where its data is, and this format."""
    _write_graph(folder, graph)
    saved, current = (
        read_config(folder),
        {x: config[x] for x in ("format_version", "source", "graph")},
    )
    if saved | current != saved:
        files.write_json(folder / CONFIG, saved | current)


def _write_graph(folder: Path, graph: Graph) -> None:
    files.write_bytes(folder / GRAPH, graph.module)
    files.write_bytes(folder / WRAPPED_GRAPH, graph.wrapper)


def delete_old_result(folder: Path) -> None:
    """Before a step is taken, since these describe other weights. The log keeps their figures."""
    for name in (RESULT, held_out.FILE, REPORT):
        (folder / name).unlink(missing_ok=True)


def say(folder: Path, text: str) -> None:
    """Tell the user, and the log."""
    if cluster.is_main_process():
        terminal.say(text)
        log(folder, text)


def log(folder: Path, text: str) -> None:
    with (folder / LOG).open("a", encoding="utf-8") as file:
        print(terminal.printable(text), file=file)
