"""Starting a run folder, or taking up one that exists."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from imgcls_jax import cluster, files, terminal
from imgcls_jax.data.splitting import Splits
from imgcls_jax.errors import UserError
from imgcls_jax.store.config import differences
from imgcls_jax.store.run import CONFIG, GRAPH, SPLIT, read_config


@contextmanager
def claim(out: str | Path | None, name: str, resume: bool) -> Iterator[Path]:
    """The run's folder, for this job alone.

    It is marked before any data is read, so that a run killed that early can also be resumed.
    """
    out = None if out is None else Path(out).expanduser()
    with ExitStack() as stack:
        yield Path(cluster.by_leader(lambda: str(_claim(out, name, resume, stack))))


def _claim(out: Path | None, name: str, resume: bool, stack: ExitStack) -> Path:
    check_target(out, resume)
    existed = bool(out and out.exists())
    folder = out or new_folder(name)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / files.LOCK).touch(exist_ok=resume)  # even where there are no locks, one run wins
        stack.enter_context(files.alone_in(folder, wait=False))
    except (FileExistsError, BlockingIOError):
        raise UserError(f"Another process is training {folder}. Stop it first.") from None
    if not resume:
        stack.callback(_remove_if_unused, folder, existed)
    return folder


def _remove_if_unused(folder: Path, existed: bool) -> None:
    if [path.name for path in folder.iterdir()] == [files.LOCK]:
        (folder / files.LOCK).unlink()
        if not existed:
            folder.rmdir()


def check_target(out: Path | None, resume: bool) -> None:
    if resume and out is None:
        raise UserError("--resume needs --out RUN, the folder of the run to continue.")
    if resume and out:
        if (out / CONFIG).exists() or not (out / files.LOCK).exists():
            read_config(out)
    elif out and out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Choose another --out, or add --resume.")


def record(folder: Path, config: dict[str, Any], splits: Splits, script: Path | None) -> None:
    """Write down what the run is or, if that has been done, refuse any other run."""
    if not (folder / CONFIG).exists():
        files.write_json(folder / SPLIT, splits.record(), indent=None)
        if script:
            shutil.copyfile(script, folder / "script.py")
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


def go_on(folder: Path, config: dict[str, Any], graph: bytes) -> None:
    """Once nothing can refuse the run: its graph, where its data now is, and this format."""
    with files.atomic(folder / GRAPH) as draft:
        draft.write_bytes(graph)
    current = {name: config[name] for name in ("format_version", "source")}
    files.write_json(folder / CONFIG, read_config(folder) | current)


def log(folder: Path, text: str) -> None:
    with (folder / "log.txt").open("a", encoding="utf-8") as file:
        print(terminal.printable(text), file=file)


def new_folder(name: str) -> Path:
    """Make runs/NAME/TIME, with a number after it if another run has that second."""
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in count(1):
        folder = Path("runs", name, stamp if attempt == 1 else f"{stamp}_{attempt}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        return folder
    raise AssertionError
