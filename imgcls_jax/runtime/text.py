"""Rows of values as an aligned table, or as a line of CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from imgcls_jax.runtime.terminal import printable

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def table(rows: Iterable[Sequence[object]]) -> str:
    """The first column aligned left and the others right, wide characters included."""
    cells = [[Text(printable(str(cell)).replace("\n", "\\n")) for cell in row] for row in rows]
    columns = (Column(justify="right" if i else "left") for i in range(len(cells[0])))
    grid = Table(*columns, box=None, show_header=False, pad_edge=False)
    for row in cells:
        grid.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=10**6, color_system=None, force_jupyter=False).print(grid)
    return text.getvalue().removesuffix("\n")


def csv_line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(_not_a_formula, cells))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _not_a_formula(cell: object) -> object:
    """A spreadsheet would run text that starts with = + - or @. An apostrophe stops it."""
    risky = isinstance(cell, str) and _FORMULA.match(cell)
    return f"'{cell}" if risky and not re.fullmatch(r"-\d+", str(cell)) else cell


def unguard(cell: str) -> str:
    """Drop the apostrophe that keeps a spreadsheet from reading text as a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell
