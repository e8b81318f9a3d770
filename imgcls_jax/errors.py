"""The ways a command ends early without a traceback."""

from pathlib import Path
from signal import SIGINT


class UserError(Exception):
    """Names a cause and a remedy. Commands print it and exit with status 2."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM during a run, which can go on from what is in `folder`."""

    def __init__(self, folder: Path, signal: int = SIGINT) -> None:
        super().__init__(f"resume with out={str(folder)!r}, resume=True")
        self.folder, self.signal = folder, signal
