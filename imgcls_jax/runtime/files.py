"""Where the project keeps things, and writing them so that a crash leaves no half of one."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec
import platformdirs

from imgcls_jax.errors import UserError

LOCK = ".imgcls-lock"
DRAFT = ".partial-"
SECONDS_UNTIL_ABANDONED = 24 * 3600  # for another machine's draft


def data_folder() -> Path:
    return Path(os.environ.get("IMGCLS_DATA") or user_cache_folder()).expanduser().absolute()


def user_cache_folder() -> Path:
    return platformdirs.user_cache_path("imgcls-jax")


def private_cache(kind: str, *key: object) -> Path:
    """Where this user keeps what is made from the data that `key` describes."""
    return data_folder() / kind / digest_of(ascii([*key, os.getuid()]).encode())


def stamp_of(paths: Iterable[Path], *versions: object) -> str:
    """A name that changes with any of the files."""

    def stamp(path: Path) -> tuple:
        try:
            status = path.stat()
        except (OSError, ValueError):
            return (str(path),)
        return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return digest_of(ascii([*versions, *map(stamp, paths)]).encode())


@contextmanager
def atomic(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a path to make a file or folder at, which becomes `target` if the block succeeds.

    What is `durable` is on the disk by then, and so survives a power cut.
    """
    with scratch_in(target.parent, target) as scratch:
        yield (draft := scratch / target.name)
        for path in (*draft.rglob("*"), draft) if durable else ():
            _flush(path)
        draft.replace(target)
        if durable:
            _flush(target.parent)


@contextmanager
def scratch_in(folder: Path, target: Path) -> Iterator[Path]:
    """A temporary folder in which to draft `target`."""
    make_folder(folder)
    try:
        with tempfile.TemporaryDirectory(prefix=_our_drafts(), dir=folder) as scratch:
            yield Path(scratch)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(f"The disk is too full to write {target}. Make room.") from error
        raise


def _flush(path: Path) -> None:
    file = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # the drive cannot
            raise
    finally:
        os.close(file)


def remove_whole(folder: Path) -> None:
    """Delete a folder of ours so that a kill leaves no half of it under its name."""
    with scratch_in(folder.parent, folder) as scratch:
        folder.rename(scratch / folder.name)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        cause = "a link that leads nowhere" if not Path(error.filename).exists() else "a file"
        raise UserError(
            f"Cannot make {folder}: {error.filename} is {cause}. Mend or remove it."
        ) from None


@contextmanager
def built_once(target: Path) -> Iterator[Path]:
    """`atomic` for a folder, where it is no failure if another process gets there first."""
    try:
        with atomic(target, durable=False) as draft:
            yield draft
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST) or not target.exists():
            raise


@contextmanager
def lock_directory(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Lock `folder`, and clear out the drafts of processes that were killed in it."""
    make_folder(folder)
    with (folder / LOCK).open("a") as lock:
        if _lock(lock, wait):  # without locks, any draft may be in use
            for draft in folder.glob(f"{DRAFT}*"):
                # On some shared drives a lock holds only within one machine.
                if draft.name.startswith(_our_drafts()) or _is_abandoned(draft):
                    shutil.rmtree(draft, ignore_errors=True)
        yield


def has_locks(folder: Path) -> bool:
    """Some network and cloud drives have none."""
    with tempfile.TemporaryFile(dir=folder) as file:
        return _lock(file, wait=False)


def _lock(file: IO[Any], wait: bool) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def this_machine() -> str:
    """A short name for it, which is safe in a path."""
    return digest_of(os.fsencode(socket.gethostname()))[:8]


def _our_drafts() -> str:
    return f"{DRAFT}{this_machine()}-"


def _is_abandoned(draft: Path) -> bool:
    try:
        last_written = max(path.lstat().st_mtime for path in (draft, *draft.rglob("*")))
    except OSError:  # it changed as we looked
        return False
    return time.time() - last_written > SECONDS_UNTIL_ABANDONED


def digest_of(content: bytes) -> str:
    """Stored runs hold these, so it must never change."""
    return hashlib.sha256(content).hexdigest()[:16]


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as draft:
        draft.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(content, indent=indent, ensure_ascii=False) + "\n")


def read_json(path: Path, schema: Any = Any) -> Any:
    """The whole content, also what `schema` does not mention."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (ValueError, RecursionError) as error:
        raise damaged(path, "it is not JSON") from error
    return validated(content, schema, path)


def validated(content: Any, schema: Any, path: Path) -> Any:
    """A run's files may come from a stranger, so nothing in them is used before this."""
    try:
        msgspec.convert(content, schema)
    except msgspec.ValidationError as error:
        raise damaged(path, str(error)) from None
    return content


def damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is damaged: {cause}. Restore it from a copy.")
