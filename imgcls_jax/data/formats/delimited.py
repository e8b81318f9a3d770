"""Text to rows of cells: its delimiter, its header, and any columns that are pixels."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from imgcls_jax.data.split_names import split_named
from imgcls_jax.data.walking import is_image

HEADER_LINES = 50  # how far down the header may be, below titles and notes
FEWEST_PIXELS = 64

Row = tuple[int, list[str]]  # its line, and its cells


class Top(NamedTuple):
    delimiter: str
    first_line: int  # of data
    header: list[str]  # empty if it has none
    rows: list[list[str]]  # the first few


def rows_in(
    text: str, delimiter: str, strict: bool, exact: bool = False, pixels: slice | None = None
) -> Iterator[Row]:
    lines = io.TextIOWrapper(io.BytesIO(text.rstrip("\x1a").encode()), "utf-8")  # StringIO is large
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=not exact, strict=strict)
    for cells in reader:
        if pixels and len(cells) > pixels.start:  # a string for each would take gigabytes
            cells[pixels] = [" ".join(cells[pixels])]
        if any(stripped := [cell.replace("\0", "").strip() for cell in cells]):
            yield reader.line_num, cells if exact else stripped


def find_top(text: str, is_header: Callable[[list[str]], bool]) -> Top:
    """`is_header` knows one by the usual name of a column."""
    top = "\n".join(text[: 2**21].splitlines()[:HEADER_LINES])
    by_mark = {mark: list(rows_in(top, mark, False)) for mark in ",;\t|" if mark in f",{top}"}
    rows = [(line, mark, cells) for mark, some in by_mark.items() for line, cells in some]
    for line, mark, cells in sorted(rows, key=lambda row: (row[0], -len(row[2]))):
        if any(is_image(cell) for cell in cells):
            break
        if is_header(cells):
            above = [x for number, x in by_mark[mark] if number < line and len(x) == len(cells)]
            if len(cells) > 1 and above and _is_data(cells, above):  # its class is called "path"
                break
            return Top(mark, line + 1, cells, [x for number, x in by_mark[mark] if number > line])

    # No usual name, so the header is the first of the most rows that have one width.
    shapes = Counter((mark, len(cells)) for _, mark, cells in rows if len(cells) > 1)
    mark, width = max(shapes, key=lambda x: (shapes[x], x[1]), default=(",", 1))
    full = [row for row in by_mark[mark] if len(row[1]) == width]
    filled = [row for row in full if 2 * sum(map(bool, row[1])) > width]  # and so not a title
    if not filled:
        return Top(mark, 1, [], [])
    line, (first, *below) = filled[0][0], (cells for _, cells in filled)
    if _is_data(first, below):
        return Top(mark, line, [], [first, *below])
    return Top(mark, line + 1, first, below)


def _is_data(first: list[str], below: list[list[str]]) -> bool:
    """A header has no file name, and no cell that is like those below it."""
    if any(map(is_image, first)):
        return True
    if f",{','.join(map(str, range(FEWEST_PIXELS)))}," in f",{','.join(first)},":
        return False  # pandas numbers the columns that have no name
    columns = zip(first, *below, strict=True)
    # The columns of a one-hot set may be called 0, 1 and 2, so one numeric name proves nothing.
    alike = [_form(name) in map(_form, cells) for name, *cells in columns if name]
    return alike[0] or all(alike)


def _form(cell: str) -> str:
    """With one mark for any number or hash."""
    return re.sub(r"[\da-f-]{8,}|\d+", "0", cell)


def pixel_columns(top: Top) -> slice | None:
    """Many columns of numbers, which are named alike and are not one-hot."""
    numbers = (bool(re.fullmatch(r"[-+\d.,eE]+", x)) for row in top.rows[:1] for x in row)
    end = 0
    for _, alike in groupby(map(_form, top.header) if top.header else numbers):
        run = slice(end, end := end + len(list(alike)))
        if run.stop - run.start >= FEWEST_PIXELS:
            lit = (sum(bool(x.strip("0.,")) for x in cells[run]) for cells in top.rows)
            return run if max(lit, default=0) > 2 else None
    return None


def with_tabs(text: str) -> str:
    """A list whose cells are parted by spaces, which a path or a class's name may also have."""

    def halves(line: str) -> tuple[str, str]:
        words = line.strip().split(" ")
        end = next((place + 1 for place, word in enumerate(words) if is_image(word)), 1)
        if end == len(words) > 1 and (words[0].isdecimal() or (end == 2 and "/" in words[1])):
            end = 1  # the label comes first
        return " ".join(words[:end]), " ".join(words[end:]).strip()

    rows = [("", "") if line.startswith("#") else halves(line) for line in text.splitlines()]
    rests = [rest.split() for _, rest in rows if rest]
    is_even = len(set(map(len, rests))) == 1
    are_cells = is_even and any(word.isdecimal() or split_named(word) for word in rests[-1])
    lines = ([first, *(rest.split() if are_cells else [rest])] for first, rest in rows)
    return "\n".join("\t".join(filter(None, cells)) for cells in lines)
