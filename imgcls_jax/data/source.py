"""What every source gives: examples that are not yet decoded, and problems in place of bad ones."""

import errno
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imgcls_jax.data.split_names import HELD_OUT
from imgcls_jax.errors import UserError
from imgcls_jax.runtime import terminal

MAX_BYTES = 256 * 2**20  # of one image file or record
DENIED = "cannot be read: you lack the permission"


_FAULTS_OF_A_FILE = (
    *(errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR),
    *(errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL),
)


class Example(NamedTuple):
    id: str
    image: Path | bytes | np.ndarray  # a file, its contents, or uint8 pixels (h, w, c)
    label: int | str | None = None
    split: str = "train"
    label_name: str | None = None  # what the data calls a numeric label
    why_unlabelled: str = "has no label"
    digest: str | None = None  # of the original, if this is a packed copy
    picture: str | None = None  # likewise
    group: str | None = None  # such as a patient, whose images must not be split up


class Problem(NamedTuple):
    id: str
    reason: str
    split: str = "train"


Items = list[Example | Problem]


@dataclass(frozen=True)
class Source:
    files: Sequence[Path]  # a change to any of them outdates the decoded copy
    read: Callable[[], Iterator[Example | Problem]]
    # Why its labels or splits cannot be trusted, if so. Its images can still be classified.
    doubt: Callable[[], str | None] = lambda: None
    how: Callable[[], str] = lambda: ""  # it is read, in words that follow "as"
    name_of: Callable[[Path], str] = Path.as_posix  # what the user calls one of its files


def say_how(data: object, how: str, splits: Iterable[str] = ()) -> None:
    counts = Counter(splits)
    sizes = [f"{counts[split]:,} {split}" for split in ("train", *HELD_OUT) if counts[split]]
    sizes = [f"{counts.total():,}"] if counts.keys() == {"train"} else sizes
    if how:
        terminal.say(f"Reading {data} as {how}." + f" Images: {', '.join(sizes)}." * bool(counts))


def refuse_if_drive_failed(error: Exception, name: object) -> None:
    """A network drive that hiccups must not turn good images into problems, which are cached."""
    if isinstance(error, OSError) and error.errno and error.errno not in _FAULTS_OF_A_FILE:
        message = f"Could not read {name}: {error.strerror}. Check its drive, and try again."
        raise UserError(message) from error


def set_aside[Item](items: Iterable[Item | Problem], problems: list[Problem]) -> Iterator[Item]:
    """Pass on the good items, and append the rest to `problems`."""
    for item in items:
        if isinstance(item, Problem):
            problems.append(item)
        else:
            yield item


def list_problems(problems: Sequence[Problem]) -> str:
    return "".join(f"\n  {problem.id}: {problem.reason}" for problem in problems)


def refuse_or_skip(problems: Sequence[Problem], skip: bool) -> None:
    """Name every problem at once, as an error unless the user chose to skip them."""
    if not problems:
        return
    listing = list_problems(problems)
    count = f"{len(problems):,} bad input{'s' * (len(problems) > 1)}"
    if not skip:
        raise UserError(f"Found {count}:{listing}\nMend the data, or pass --skip-bad to go on.")
    terminal.say(f"Skipping {count}:{listing}")


def natural_order(label: int | str) -> tuple:
    """A sort key that puts 2 before 10, in numbers and inside names."""
    parts = re.split(r"(^-\d{1,18}|\d{1,18})", str(label))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(label)


def name_classes(names: dict[int | str, str | None]) -> dict[int | str, str]:
    """The class name of each label, in class order: the data's own, or else the label itself."""
    chosen = {label: names[label] or str(label) for label in sorted(names, key=natural_order)}
    uses = Counter(names.values())
    # ImageNet has two classes called "crane".
    return {
        label: f"{name} ({label})" if uses[name] > 1 else name for label, name in chosen.items()
    }
