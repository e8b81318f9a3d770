"""Which script started a run, so that the run can take its name and keep a copy."""

import inspect
from pathlib import Path


def calling_script() -> Path | None:
    """The file of whoever called our caller. A notebook cell has none.

    Only the call stack knows: `__main__` may be a launcher, a debugger or a test runner.
    """
    frame = inspect.stack(context=0)[2].frame
    path = Path(frame.f_globals.get("__file__", ""))
    is_ours = path.is_relative_to(Path(__file__).parents[1])  # `main`, called from a cell
    return path if path.is_file() and not is_ours else None


def run_name(script: Path | None) -> str:
    return script.stem if script else "experiment"
