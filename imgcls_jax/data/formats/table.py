"""The header and rows of a CSV, as a spreadsheet saves it."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import charset_normalizer

from imgcls_jax.data.walking import is_image
from imgcls_jax.errors import UserError

SUFFIXES = (".csv", ".tsv", ".txt")
MAX_BYTES = 2**30
HEADER_LINES = 50  # how far down the header may be, below titles and notes
PATH_COLUMNS = (
    *("path", "filepath", "imagepath", "filename", "file", "imagename", "image", "img", "id"),
)

Row = tuple[int, list[str]]  # its line, and its cells


@dataclass(frozen=True)
class Table:
    """Every row has at least `width` cells. Any beyond those is a fault."""

    path: Path
    delimiter: str
    header: list[str]  # empty if it has none
    width: int
    rows: list[Row]

    def column(self, place: int) -> list[str]:
        return [cells[place] for _, cells in self.rows]

    def find(self, chosen: str | None, usual: Sequence[str] = ()) -> int | None:
        """The place of the column `chosen`, or without that, of the first of `usual`."""
        return find_column(self.header, chosen, usual)

    @property
    def columns_in_words(self) -> str:
        if self.header:
            return f"Its columns are {', '.join(filter(None, self.header))}."
        return "It has no header, so add one."


def read_table(path: Path, image_key: str | None = None, *, exact: bool = False) -> Table:
    """With `exact`, cells keep the spaces around them."""
    text = read_text(path)
    try:
        delimiter, first_line, header = _find_header(text, image_key)
        rows = [row for row in _rows(text, delimiter, True, exact) if row[0] >= first_line]
    except csv.Error as error:
        message = f"{path} is not a valid CSV ({error}). Check its quotation marks."
        raise UserError(message) from None
    width = len(header or (rows[0][1] if rows else ()))
    rows = [
        (line, cells) for line, cells in rows if cells != header
    ]  # as in files that were joined
    for _, cells in rows:
        cells += [""] * (width - len(cells))
    return Table(path, delimiter, header, width, rows)


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB. Use TFRecords.")
    # Older code pages cannot be told apart, and a wrong guess would rename classes.
    match = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=["utf_8", "utf_16"], threshold=1000
    ).best()
    if match is None:
        raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".')
    return str(match)


def simple(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", name).casefold())


def find_column(header: Sequence[str], chosen: str | None, usual: Sequence[str]) -> int | None:
    names = [simple(cell) for cell in header]
    wanted = (simple(chosen),) if chosen else usual
    return next((names.index(name) for name in wanted if name in names), None)


def unguard(cell: str) -> str:
    """Drop the apostrophe that keeps a spreadsheet from reading text as a formula."""
    return re.sub(r"^'(?=\s*[=+\-@]|[\t\r])", "", cell) if cell.startswith("'") else cell


def _rows(text: str, delimiter: str, strict: bool, exact: bool = False) -> Iterator[Row]:
    lines = io.StringIO(text.rstrip("\x1a"), newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=not exact, strict=strict)
    for cells in reader:
        if any(stripped := [cell.replace("\0", "").strip() for cell in cells]):
            yield reader.line_num, cells if exact else stripped


def _find_header(text: str, image_key: str | None) -> tuple[str, int, list[str]]:
    """The delimiter, the first line of data, and the header if there is one."""
    top = "\n".join(text[: 2**16].splitlines()[:HEADER_LINES])
    by_mark = {mark: list(_rows(top, mark, False)) for mark in ",;\t|"}
    rows = [(line, mark, cells) for mark, some in by_mark.items() for line, cells in some]
    for line, mark, cells in sorted(rows, key=lambda row: (row[0], -len(row[2]))):
        if any(is_image(cell) for cell in cells):
            break
        if find_column(cells, image_key, PATH_COLUMNS) is not None:
            return mark, line + 1, cells

    # No usual name, so the header is the first of the most rows that have one width.
    shapes = Counter((mark, len(cells)) for _, mark, cells in rows if len(cells) > 1)
    mark, width = max(shapes, key=lambda x: (shapes[x], x[1]), default=(",", 1))
    full = [row for row in by_mark[mark] if len(row[1]) == width]
    filled = [row for row in full if 2 * sum(map(bool, row[1])) > width]  # and so not a title
    if not filled:
        return mark, 1, []
    (line, first), below = filled[0], [cells for _, cells in islice(filled, 1, None)]
    if _is_data(first, below):
        return mark, line, []
    return mark, line + 1, first


def _is_data(first: list[str], below: list[list[str]]) -> bool:
    """A header has no file name, and no cell that is like those below it."""

    def form(cell: str) -> str:
        return re.sub(r"\d+", "0", cell)

    if any(map(is_image, first)):
        return True
    columns = zip(first, *below, strict=True)
    # The columns of a one-hot set may be called 0, 1 and 2, so one numeric name proves nothing.
    alike = [form(name) in map(form, cells) for name, *cells in columns if name]
    return alike[0] or all(alike)
