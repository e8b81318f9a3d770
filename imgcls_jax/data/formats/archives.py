"""Zip and tar archives, unpacked once into the data folder."""

import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from imgcls_jax.data import unread, walking
from imgcls_jax.errors import UserError
from imgcls_jax.runtime import files, terminal

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
ALWAYS_ALLOWED_BYTES = 2**30
MOST_GROWTH = 100  # beyond that. Images hardly shrink in an archive, and tables to a tenth.
BYTES_PER_FILE = 4096  # what the smallest takes on a disk

Member = tuple[str, Callable[[], Any] | None]  # its name, and how to open it unless it is a link


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def unpacked(data: Path, paths: Sequence[Path]) -> Path:
    """A folder with what the archives among `paths` hold, and copies of the other files."""
    home = files.private_cache("unpacked", str(data.absolute()))
    folder = home / files.stamp_of(paths)
    with files.lock_directory(home):
        note = home / f"{folder.name}.json"  # a cache cleaner may have taken some of the files
        if not note.exists() or files.read_json(note) != _count_files(folder):
            for outdated in home.glob("*/"):
                shutil.rmtree(outdated, ignore_errors=True)
            with files.built_once(folder) as draft:
                draft.mkdir(mode=0o700)
                _fill(draft, data, paths)
            files.write_json(note, _count_files(folder))
    return folder


def _count_files(folder: Path) -> int:
    return sum(len(names) for _, _, names in os.walk(folder))


def _fill(folder: Path, data: Path, paths: Sequence[Path]) -> None:
    limit = max(ALWAYS_ALLOWED_BYTES, MOST_GROWTH * sum(path.stat().st_size for path in paths))
    room = limit = min(limit, shutil.disk_usage(folder).free)

    def spend(size: int) -> None:
        nonlocal room
        if (room := room - max(size, BYTES_PER_FILE)) < 0:
            raise UserError(
                f"{data} unpacks to over {limit / 2**30:.1f} GiB. The limit is 1 GiB or "
                f"{MOST_GROWTH} times its size, and the free space in {files.data_folder()}. "
                "If you trust it, unpack it yourself and give the folder."
            )

    for path in paths:
        target = folder / path.relative_to(data)
        if is_archive(path):
            _extract(path, _without_suffix(target) if path != data else folder, spend)
        else:
            files.make_folder(target.parent)
            shutil.copyfile(path, target)
    inside = walking.walk(folder, [])
    if not walking.are_mainly_images(inside):  # a contest's download is an archive of archives
        for path in filter(is_archive, inside):
            _extract(path, _without_suffix(path), spend)
            path.unlink()


def _without_suffix(path: Path) -> Path:
    suffix = next(x for x in SUFFIXES if path.name.lower().endswith(x))
    stem = path.name[: -len(suffix)]
    return path.parent if walking.is_list(stem) else path.with_name(stem)


def _extract(path: Path, folder: Path, spend: Callable[[int], None]) -> None:
    """Only plain files are made, so that no link can lead a later one out of `folder`."""
    unread.refuse(path)
    links = 0
    try:
        with terminal.progress() as bar:
            for count, (name, open_member) in enumerate(_members(path, spend)):
                place = PurePosixPath(name.replace("\\", "/").lstrip("/"))
                if ".." in place.parts:
                    raise ValueError(f"its file {name} would lie outside it")
                links += not open_member
                if open_member:
                    files.make_folder((folder / place).parent)
                    with open_member() as content, (folder / place).open("wb") as file:
                        shutil.copyfileobj(content, file)
                if count % 256 == 0:
                    bar(count, f"unpacking {path.name}: {count:,} files")
    except UnicodeDecodeError:  # as with tables, a wrong guess would rename classes
        raise UserError(f"The names in {path} are not UTF-8. Unpack it yourself.") from None
    except (
        *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
        *(EOFError, ValueError, RuntimeError),  # the last for a password, or a rare compression
    ) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise UserError(
            f"Cannot unpack {path}: {cause}. Download it again, or unpack it yourself."
        ) from None
    if links:
        terminal.say(f"Not following the {links:,} link{'s' * (links > 1)} in {path.name}.")


def _members(path: Path, spend: Callable[[int], None]) -> Iterator[Member]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:
            entries = [x for x in archive.infolist() if not x.filename.endswith(("/", "\\"))]
            for entry in entries:  # zipfile never gives more than is declared here
                spend(entry.file_size)
            for x in entries:
                is_link = stat.S_ISLNK(x.external_attr >> 16)
                yield x.filename, None if is_link else partial(archive.open, x)
        return
    with tarfile.open(path) as tar:
        for member in tar:
            spend(member.size)
            if not member.isdir():
                yield member.name, partial(tar.extractfile, member) if member.isfile() else None
        # tarfile takes a cut for the end, if it falls between two files.
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it is cut short")
