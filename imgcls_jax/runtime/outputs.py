"""The folders that commands write to. None replaces a file of the user's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from imgcls_jax.errors import UserError
from imgcls_jax.runtime.files import LOCK, atomic, make_folder, scratch_in

OUTPUT = ".imgcls-output"


@contextmanager
def filled(out: Path) -> Iterator[Path]:
    """`atomic` for a folder that the user has named. One that exists, empty, stays that folder."""
    check_new(out)
    if not out.exists():
        with atomic(out.absolute(), durable=False) as draft:
            draft.mkdir()
            yield draft
        return
    with scratch_in(out, out) as scratch:
        yield scratch
        for path in scratch.iterdir():
            path.rename(out / path.name)


def _stamped_folder(name: str) -> Path:
    """Make runs/NAME/TIME, with a number after it if another run has that second."""
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    make_folder(Path("runs", name))
    for attempt in count(1):
        folder = Path("runs", name, stamp if attempt == 1 else f"{stamp}_{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError


@contextmanager
def new_folder(out: Path | None, name: str) -> Iterator[Path]:
    """Make `out`, or else runs/NAME/TIME. It is taken back if the block writes nothing in it."""
    existed = bool(out and out.exists())
    check_new(out)
    folder = out or _stamped_folder(name)
    make_folder(folder)
    try:
        yield folder
    finally:
        if any(folder.iterdir()):
            mark_as_output(folder)
        elif not existed:
            folder.rmdir()


def own_folder(folder: Path) -> None:
    """Take a folder that is new, empty or an earlier output, in which files may be replaced."""
    if not os.path.lexists(folder / OUTPUT):
        check_new(folder)
        make_folder(folder)
        mark_as_output(folder)


def mark_as_output(folder: Path) -> None:
    with suppress(OSError):  # a full disk has a better message on its way
        (folder / OUTPUT).touch(exist_ok=False)  # which follows no link


def is_output(folder: Path) -> bool:
    """Whether a command wrote it. Readers skip such a folder, or its figures would be a class."""
    return os.path.lexists(folder / OUTPUT) or os.path.lexists(folder / LOCK)


def check_new(out: Path | None) -> None:
    if out and os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Name a new folder.")
