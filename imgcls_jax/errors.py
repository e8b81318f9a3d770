"""The ways a command ends early without a traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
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
    except (
        MemoryError,
        RuntimeError,
        ValueError,
    ) as error:  # JAX's kind differs by where it ran out
        if isinstance(error, MemoryError) or re.search(
            "RESOURCE_EXHAUSTED|Out of memory", str(error)
        ):
            raise UserError(f"There is not enough memory. {advice}") from error
        raise
