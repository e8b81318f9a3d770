"""The ways a command ends early without a traceback."""

from pathlib import Path


class UserError(Exception):
    """Names a cause and a remedy. Commands print it and exit with status 2."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during training. Every finished epoch is in `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(f"resume with out={str(folder)!r}, resume=True")
        self.folder = folder
