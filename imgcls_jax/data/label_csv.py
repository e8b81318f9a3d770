"""A CSV of image paths and labels, and optionally splits, as a spreadsheet saves it."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from imgcls_jax.data.folders import is_image
from imgcls_jax.data.source import Example, Problem, Source, list_problems, set_aside, split_in
from imgcls_jax.errors import UserError
from imgcls_jax.options import ReadOptions

SUFFIXES = (".csv", ".tsv", ".txt")
MAX_BYTES = 2**30
PATH_COLUMNS = (
    "path",
    "filepath",
    "imagepath",
    "filename",
    "file",
    "imagename",
    "image",
    "img",
    "id",
)
LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "target")
HEADER_LINES = 50  # how far down the header may be, below titles and notes


class Layout(NamedTuple):
    delimiter: str
    first_row: int
    width: int
    path: int
    label: int | None
    split: int | None = None
    why_unlabelled: str = ""


def source(path: Path, reading: ReadOptions) -> Source:
    text = _read_text(path)
    try:
        items = list(_parse(path, text, _find_layout(path, text, reading)))
    except csv.Error as error:
        raise UserError(
            f"{path} is not a valid CSV ({error}). Check its quotation marks."
        ) from None
    examples = [item for item in items if isinstance(item, Example)]
    _check_spelling(path, {str(example.label) for example in examples if example.label})
    images = [example.image for example in examples if isinstance(example.image, Path)]
    return Source([path, *images], lambda: iter(items))


def listed_images(path: str | Path) -> frozenset[str]:
    """The ids in a list of images to leave out."""
    problems: list[Problem] = []
    rows = source(Path(path).expanduser(), ReadOptions()).read()
    ids = frozenset(row.id for row in set_aside(rows, problems))
    if problems:
        raise UserError(f"Mend the list of images to leave out:{list_problems(problems)}")
    return ids


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB. Use TFRecords.")
    # Older code pages cannot be told apart, and a wrong guess would rename classes.
    match = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=["utf_8", "utf_16"], threshold=1000
    ).best()
    if match is None:
        raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".')
    return str(match)


def _rows(text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(text.rstrip("\x1a"), newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    for cells in reader:
        if any(cells := [cell.replace("\0", "").strip() for cell in cells]):
            yield reader.line_num, cells


def _find_layout(path: Path, text: str, reading: ReadOptions) -> Layout:
    top = "\n".join(text[: 2**16].splitlines()[:HEADER_LINES])
    rows = [(line, mark, cells) for mark in ",;\t|" for line, cells in _rows(top, mark, False)]
    rows.sort(key=lambda row: (row[0], -len(row[2])))
    header: list[str] = []
    for line, delimiter, cells in rows:
        named = [is_image(Path(cell)) for cell in cells]
        image = _column(cells, reading.image_key, PATH_COLUMNS)
        if image is not None and not any(named):
            label = _column(cells, reading.label_key, LABEL_COLUMNS)
            why = f"has no label column among {', '.join(cells)}; name it with --label-key"
            split = _column(cells, None, ("split", "subset", "partition"))
            return Layout(delimiter, line + 1, len(cells), image, label, split, why)
        if any(named):
            if not header and len(cells) == 2 and sum(named) == 1:
                return Layout(delimiter, line, 2, named.index(True), named.index(False))
            break
        header = cells if len(cells) > 1 else header
    raise UserError(
        f"{path} has no column called {reading.image_key or 'path'}"
        + (f", only {', '.join(header)}." if header else ".")
        + " Head the columns path and label, or name them with --image-key and --label-key."
    )


def _column(cells: list[str], chosen: str | None, usual: tuple[str, ...]) -> int | None:
    def simple(name: str) -> str:
        return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", name).casefold())

    names = [simple(cell) for cell in cells]
    wanted = (simple(chosen),) if chosen else usual
    return next((names.index(name) for name in wanted if name in names), None)


def _parse(path: Path, text: str, layout: Layout) -> Iterator[Example | Problem]:
    first_mention: dict[str, tuple[int, Example]] = {}
    for line, cells in _rows(text, layout.delimiter, strict=True):
        if line < layout.first_row:
            continue
        place = f"{path.name} line {line}"
        cells += [""] * (layout.width - len(cells))
        name = _unguard(cells[layout.path])
        split = "train" if layout.split is None else split_in(cells[layout.split])
        if any(cells[layout.width :]):
            yield Problem(place, f"has more cells than the header; quote any {layout.delimiter!r}")
        elif not name:
            yield Problem(place, "has no path")
        elif split is None:
            yield Problem(place, "has a split other than train, val or test")
        else:
            label = None if layout.label is None else _label(cells[layout.label])
            why = layout.why_unlabelled if layout.label is None else "has an empty label"
            image = _locate(path.parent, name)
            example = Example(name.replace("\\", "/"), image, label, split, why_unlabelled=why)
            first_line, first = first_mention.setdefault(example.id, (line, example))
            if first == example:
                yield example
            else:
                yield Problem(place, f"gives {name} another label or split than line {first_line}")


def _label(cell: str) -> str | None:
    if re.fullmatch(r"#(N/A|NAME\?|[A-Z/0]+!)", cell):  # a formula that failed
        return None
    # A column of whole numbers that has a gap, or has been formatted, is saved as 1.0, 2.0, ...
    whole = re.fullmatch(r"(-?\d+)[.,]0{1,2}", cell)
    return whole[1] if whole else unicodedata.normalize("NFC", _unguard(cell)) or None


def _unguard(cell: str) -> str:
    """Drop the apostrophe that keeps a spreadsheet from reading text as a formula."""
    return re.sub(r"^'(?=[=+\-@])", "", cell)


def _locate(folder: Path, name: str) -> Path:
    """The file, also if the CSV was written on a system that spells paths another way."""
    slashed = name.replace("\\", "/")
    spellings = [name, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))]
    if len(set(spellings)) == 1:
        return folder / name
    candidates = [folder / spelling for spelling in spellings]
    return next(filter(os.path.exists, candidates), candidates[1])


def _check_spelling(path: Path, labels: set[str]) -> None:
    spellings: dict[str, str] = {}
    for label in sorted(labels):
        loosely = " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())
        other = spellings.setdefault(loosely, label)
        if other != label and len(label) > 1:  # "A" and "a" are different classes of letter
            raise UserError(
                f"{path} has the labels {other!r} and {label!r}. Spell them alike if they are one "
                "class, or more differently if they are two."
            )
