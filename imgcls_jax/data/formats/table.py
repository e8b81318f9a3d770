"""The header and rows of a CSV as a spreadsheet saves it, of a plain list, or of JSON lines."""

import csv
import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer

from imgcls_jax.data import unread
from imgcls_jax.data.formats.delimited import Row, find_top, pixel_columns, rows_in, with_tabs
from imgcls_jax.data.split_names import split_in, split_named
from imgcls_jax.errors import UserError, some_of

SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".jsonl")
MAX_BYTES = 2**30
PATH_COLUMNS = (
    *("path", "filepath", "imagepath", "filename", "file", "imagename", "image", "img", "id"),
)
_SUBMISSION = re.compile(r"submi(ssion(?!s)|t\b)|ample[\W_]*(sub\b|solution)", re.I)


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

    @property
    def titles(self) -> list[str]:
        """Without a header, columns go by their numbers."""
        return self.header or [str(place + 1) for place in range(self.width)]

    def find(self, chosen: str | None, usual: Sequence[str] = ()) -> int | None:
        """The place of the column `chosen`, or without that, of the first of `usual`."""
        return find_column(self.titles, chosen, usual)

    def place_of(self, row: int) -> str:
        return f"{self.path.name} line {self.rows[row][0]}"

    @property
    def columns_in_words(self) -> str:
        if self.header:
            return f"Its columns are {some_of(filter(None, self.header), 20)}."
        return f"It has no header, so its columns are called 1 to {self.width}."


def read_table(path: Path, image_key: str | None = None, *, exact: bool = False) -> Table:
    """With `exact`, cells keep the spaces around them, and columns of pixels are not joined."""
    text = read_text(path)
    if path.suffix.lower() == ".jsonl":
        return _from_json_lines(path, text)

    def is_header(cells: list[str]) -> bool:
        is_number = str(image_key).isdecimal()  # of a column in a table with no header
        return not is_number and find_column(cells, image_key, PATH_COLUMNS) is not None

    try:
        top = find_top(text, is_header)
        is_one_column = all(len(cells) < 2 or cells[0].startswith("#") for cells in top.rows)
        if is_one_column and path.suffix.lower() != ".csv" and not exact:
            top = find_top(text := with_tabs(text), is_header)
        pixels = None if exact else pixel_columns(top)
        rows = list(rows_in(text, top.delimiter, True, exact, pixels))
    except csv.Error as error:
        message = f"{path} is not a valid CSV ({error}). Check its quotation marks."
        raise UserError(message) from None
    header = repeated = top.header  # as it comes again in files that were joined
    if pixels and header:
        before, names, after = header[: pixels.start], header[pixels], header[pixels.stop :]
        header = [*before, f"{names[0]} to {names[-1]}", *after]
        repeated = [*before, " ".join(names), *after]
    rows = [(line, cells) for line, cells in rows if line >= top.first_line and cells != repeated]
    width = len(header or (rows[0][1] if rows else ()))
    for _, cells in rows:
        cells += [""] * (width - len(cells))
    return Table(path, top.delimiter, header, width, rows)


def is_submission(path: Path) -> bool:
    """Whether it is named like a contest's sample submission, or an answer to one."""
    return bool(_SUBMISSION.search(path.stem))


def is_index(title: str) -> bool:
    """Whether it is that of the row numbers which pandas writes."""
    return simple(title) in ("", "unnamed0", "index")


def split_of_table(path: Path) -> str | None:
    """The split that its name or its folder speaks of."""
    return split_in(path.stem) or split_named(path.parent.name)


def text_of(value: object) -> str:
    """A value of JSON or Parquet, as a CSV would have it."""
    if isinstance(value, list) and len(value) < 2:
        return "".join(map(text_of, value))
    return "" if value is None else str(value).replace("\0", "").strip()


def _from_json_lines(path: Path, text: str) -> Table:
    records = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        try:
            records += [(number, dict(json.loads(line).items()))] if line.strip() else []
        except (ValueError, AttributeError, RecursionError):
            raise UserError(f"Line {number} of {path} is not a JSON object. Mend it.") from None
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(line, [text_of(record.get(key)) for key in header]) for line, record in records]
    return Table(path, "", header, len(header), rows)


def read_text(path: Path) -> str:
    unread.refuse(path)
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
