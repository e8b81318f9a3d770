"""JAX's persistent compilation cache. Its entries run as code, so only one user may write them."""

import os
import re
import stat
import zlib
from contextlib import suppress
from pathlib import Path

import jax
from jax._src.compilation_cache import decompress_executable

from imgcls_jax.runtime import files
from imgcls_jax.runtime.devices import cpu_info

CHECKED = ".checked"  # entries that are older than this file have been found whole


def enable() -> None:
    """Use a private folder, unless the user has configured a cache or no folder is private."""
    if jax.config.values["jax_compilation_cache_dir"] is None and (folder := private_folder()):
        remove_damaged_entries(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def private_folder() -> Path | None:
    """A folder that only this user can enter: in the data folder, unless others can write there."""
    # A cluster's machines share a home folder, but not always their instruction sets.
    features = re.findall(r"^(?:flags|Features).*", cpu_info(), re.M)[:1]
    name = f"compiled-{os.getuid()}-{zlib.crc32(str(features).encode()):08x}"
    data = files.data_folder().resolve()
    for home in (data, files.user_cache_folder()):
        with suppress(OSError):  # such as a folder that cannot be written
            home.mkdir(parents=True, exist_ok=True)
            # Whoever can write to a folder above ours can put their own in its place.
            if home is data and any(map(_others_can_replace_entries, (data, *data.parents))):
                continue
            (home / name).mkdir(mode=0o700, exist_ok=True)
            status = (home / name).lstat()  # a link's own mode is open to all
            if status.st_uid == os.getuid() and not status.st_mode & 0o077:
                return home / name
    return None


def _others_can_replace_entries(folder: Path) -> bool:
    status = folder.stat()
    is_open = status.st_mode & 0o022 and not status.st_mode & stat.S_ISVTX
    return bool(is_open) or status.st_uid not in (0, os.getuid())


def remove_damaged_entries(folder: Path) -> None:
    """JAX warns of an entry that a kill or a full disk cut short, but never writes it again."""
    with suppress(OSError):  # the cache only saves time
        stamp = folder / CHECKED
        checked = stamp.stat().st_mtime_ns if stamp.exists() else 0
        stamp.touch()
        for entry in folder.glob("*-cache"):
            if entry.stat().st_ctime_ns >= checked and not _is_whole(entry.read_bytes()):
                entry.unlink()


def _is_whole(entry: bytes) -> bool:
    try:
        return bool(decompress_executable(entry))
    except Exception:  # from zlib or either of two zstd libraries, whichever JAX has found
        return False
