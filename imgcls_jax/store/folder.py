"""Starting a run folder, or taking up one that exists."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from signal import SIGINT
from typing import Any

from imgcls_jax import cluster, files, terminal
from imgcls_jax.data.splitting import Splits
from imgcls_jax.errors import Interrupted, UserError
from imgcls_jax.store.checkpoints import real_path
from imgcls_jax.store.config import differences
from imgcls_jax.store.run import CONFIG, GRAPH, SPLIT, read_config, runs_inside


@contextmanager
def claim(out: str | Path | None, name: str, resume: bool) -> Iterator[Path]:
    """The run's folder, for this job alone.

    It is marked before any data is read, so that a run killed that early can also be resumed.
    Ctrl-C becomes `Interrupted` once the folder has something to resume.
    """
    out = None if out is None else Path(out).expanduser()
    with ExitStack() as stack:
        folder = Path(cluster.by_leader(lambda: str(_claim(out, name, resume, stack))))
        try:
            yield folder
        except KeyboardInterrupt as stop:
            if (folder / CONFIG).exists() or runs_inside(folder):
                raise Interrupted(folder, getattr(stop, "signal", SIGINT)) from None
            raise


def _claim(out: Path | None, name: str, resume: bool, stack: ExitStack) -> Path:
    real_path(out or Path("runs", name))  # refuses a bad one before any work is done
    if not resume:
        if out and any((out / mark).exists() for mark in (CONFIG, files.LOCK)):
            raise UserError(f"{out} already exists. Choose another --out, or add --resume.")
        out = stack.enter_context(files.new_folder(out, name))
    elif out is None:
        raise UserError("--resume needs --out RUN, the folder of the run to continue.")
    elif (out / CONFIG).exists() or not (out / files.LOCK).exists():
        read_config(out)
    try:
        (out / files.LOCK).touch(exist_ok=resume)  # even where there are no locks, one run wins
        stack.enter_context(files.alone_in(out, wait=False))
    except (FileExistsError, BlockingIOError):
        raise UserError(f"Another process is training {out}. Stop it first.") from None
    if not resume:
        stack.callback(_unmark_if_unused, out)
    return out


def _unmark_if_unused(folder: Path) -> None:
    if [path.name for path in folder.iterdir()] == [files.LOCK]:
        (folder / files.LOCK).unlink()


def record(folder: Path, config: dict[str, Any], splits: Splits) -> None:
    """Write down what the run is or, if that has been done, refuse any other run."""
    if not (folder / CONFIG).exists():
        if runs_inside(folder):
            raise UserError(f"{folder} holds several runs. Resume it with its --seeds or --folds.")
        files.write_json(folder / SPLIT, splits.record(), indent=None)
        files.write_json(folder / CONFIG, config)
        return
    saved = read_config(folder)
    if changed := differences(saved, config):
        raise UserError(f"Cannot resume: {'; '.join(changed)}. Put it back.")
    same_images = files.read_json(folder / SPLIT) == splits.record()
    if not same_images or saved["class_names"] != config["class_names"]:
        raise UserError(
            f"Cannot resume: the images or labels differ from {saved['source']}'s then."
        )


def go_on(folder: Path, config: dict[str, Any], graph: bytes, script: Path | None) -> None:
    """Once nothing can refuse the run: its graph and script, where its data is, and this format."""
    files.write_bytes(folder / GRAPH, graph)
    if script:
        files.write_bytes(folder / "script.py", script.read_bytes())
    saved, current = read_config(folder), {x: config[x] for x in ("format_version", "source")}
    if saved | current != saved:
        files.write_json(folder / CONFIG, saved | current)


def say(folder: Path, text: str) -> None:
    """Tell the user, and the log."""
    if cluster.is_leader():
        terminal.say(text)
        log(folder, text)


def log(folder: Path, text: str) -> None:
    with (folder / "log.txt").open("a", encoding="utf-8") as file:
        print(terminal.printable(text), file=file)
