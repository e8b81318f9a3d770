"""TFRecord framing: each record is its length, that length's CRC, its data and the data's CRC."""

import gzip
import io
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import google_crc32c

from imgcls_jax.data.source import MAX_BYTES, refuse_if_drive_failed

_HEADER = struct.Struct("<Q4s")
_GZIP_START = b"\x1f\x8b\x08"


class Damage(NamedTuple):
    reason: str


def frame(record: bytes) -> bytes:
    length = struct.pack("<Q", len(record))
    return length + _checksum(length) + record + _checksum(record)


def is_tfrecord(path: Path) -> bool:
    """By name, so that a damaged file is reported as one, or else by its first record's header."""
    if not path.is_file():
        return False
    if re.search(r"\.(tfrec|record)", path.name.lower()):
        return True
    try:
        with _open(path) as file:
            return _is_header(file.read(_HEADER.size))
    except (OSError, EOFError, zlib.error):
        return False


def read_records(path: Path) -> Iterator[bytes | Damage]:
    """Each record in turn, or Damage in its place. Damage that hides the next record is last."""
    rest = "so the rest of the file cannot be read"
    try:
        if not path.stat().st_size:
            yield Damage("is an empty file")
        with _open(path) as file:
            while header := file.read(_HEADER.size):
                if len(header) < _HEADER.size:
                    raise EOFError
                if not _is_header(header):
                    yield Damage(f"has a bad CRC on its length, {rest} as a plain or gzip TFRecord")
                    return
                length, _ = _HEADER.unpack(header)
                if length > MAX_BYTES:
                    yield Damage(f"is over the limit of {MAX_BYTES >> 20} MiB, {rest}")
                    return
                record, checksum = file.read(length), file.read(4)
                if len(checksum) < 4:
                    raise EOFError
                yield record if checksum == _checksum(record) else Damage("has a bad CRC")
    except EOFError:
        yield Damage("is cut off")
    except (gzip.BadGzipFile, zlib.error) as error:
        yield Damage(f"has damaged gzip data ({error}), {rest}")
    except OSError as error:
        refuse_if_drive_failed(error, path)
        yield Damage(f"cannot be read ({error.strerror})")


def _open(path: Path) -> gzip.GzipFile | io.BufferedReader:
    with path.open("rb") as file:
        start = file.read(_HEADER.size)
    # A plain file whose first record has 559,903 bytes starts like a gzip file.
    is_gzip = start.startswith(_GZIP_START) and not _is_header(start)
    return gzip.GzipFile(path) if is_gzip else path.open("rb")


def _is_header(header: bytes) -> bool:
    return len(header) == _HEADER.size and header[8:] == _checksum(header[:8])


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
