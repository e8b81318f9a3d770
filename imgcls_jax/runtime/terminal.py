"""Progress and notes on standard error. Nothing printed is ever read as markup or control codes."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

SECONDS_BETWEEN_PLAIN_LINES = 20

_CONTROL_CODES = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Spell out control codes, which a file or class name could use to rewrite the screen."""
    return _CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], text)


def in_notebook() -> bool:
    return Path(sys.argv[0]).stem.endswith("kernel_launcher")


def say(text: str) -> None:
    _console.print(printable(text))


@contextmanager
def progress(total: int | None = None) -> Iterator[Callable[[int, str], None]]:
    """Yield `update(done, text)`: a bar on a terminal, and now and then a plain line elsewhere."""
    live = _console.is_interactive and not _console.is_jupyter  # there, a bar needs ipywidgets
    columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
    bar = Progress(
        *columns, console=_console, transient=True, refresh_per_second=2, redirect_stdout=False
    )
    task = bar.add_task("", total=total)
    last_line = time.monotonic()

    def update(done: int, text: str) -> None:
        nonlocal last_line
        if live:
            bar.update(task, completed=done, description=printable(text))
            bar.start()
        elif time.monotonic() - last_line >= SECONDS_BETWEEN_PLAIN_LINES:
            last_line = time.monotonic()
            say(text)

    try:
        yield update
    finally:
        if live:
            bar.stop()
