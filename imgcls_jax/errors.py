"""The ways a command ends early without a traceback, and lists of names for their messages."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from signal import SIGINT


class UserError(Exception):
    """A mistake in the data or the settings. Commands print its message and exit with status 2."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM during a run, which can go on from what is in `folder`."""

    def __init__(self, folder: Path, signal: int = SIGINT) -> None:
        super().__init__(f"resume with out={str(folder)!r}, resume=True")
        self.folder, self.signal = folder, signal


class NotFinite(UserError):
    """The loss or the model's outputs, from `step` on. A run finds out why."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(f"{what} stopped being finite at step {step}.")
        self.step = step


@contextmanager
def memory_explained(advice: str) -> Iterator[None]:
    """Running out of memory is no fault in the code, so it needs no traceback."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:  # JAX raises any of them
        says_so = re.search("RESOURCE_EXHAUSTED|Out of memory", str(error))
        if isinstance(error, MemoryError) or says_so:
            raise UserError(f"There is not enough memory. {advice}") from error
        raise


def some_of(names: Iterable[object], most: int = 5) -> str:
    """The first few, for a message."""
    first = list(islice(map(str, names), most + 1))
    return ", ".join(first[:most]) + " and more" * (len(first) > most)
