"""Parquet files, as Hugging Face publishes image sets. They need the extra of that name."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from imgcls_jax.data import unread
from imgcls_jax.data.formats import rows
from imgcls_jax.data.formats.table import PATH_COLUMNS, Table, find_column, text_of
from imgcls_jax.data.source import Example, Problem, Source
from imgcls_jax.data.split_names import split_in, splits_of_files
from imgcls_jax.data.walking import names_below
from imgcls_jax.errors import UserError, some_of
from imgcls_jax.options import ReadOptions

IMAGES_AT_ONCE = 64
ID_COLUMNS = ("id", "imageid", "filename")


class Described(NamedTuple):
    meaning: rows.Meaning
    column: str  # of the images
    ids: list[str]  # empty if the rows have none that tell them apart
    class_names: dict[str, str]  # by label


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def has_images(path: Path) -> bool:
    """Or else it is a table like a CSV, which may name image files."""
    with _opened(path) as file:
        return any(_holds_bytes(field) for field in file.schema_arrow)


def source(root: Path, paths: list[Path], reading: ReadOptions) -> Source:
    names, unused = names_below(root, paths), []
    if any(split_in(name) == "train" for name in names):  # such as extra-0.parquet is no part of it
        unused = [name for name in names if not split_in(name)]
        paths = [path for path, name in zip(paths, names, strict=True) if split_in(name)]
        names = names_below(root, paths)
    described = cache(lambda: _describe(paths, reading))

    def images() -> Iterator[Example | Problem]:
        ids = iter(described().ids)
        for path, name, side in zip(paths, names, splits_of_files(names), strict=True):
            for row, cell in enumerate(_cells(path, described().column)):
                id = next(ids, f"{name}#{row}")
                if content := cell["bytes"] if isinstance(cell, dict) else cell:
                    yield Example(id, content, split=side)
                else:
                    yield Problem(id, "has no image", side)

    def read() -> Iterator[Example | Problem]:
        class_names = described().class_names
        for item in rows.labelled(described().meaning, images()):
            if isinstance(item, Example) and class_names:  # -1 is a label that is withheld
                name = class_names.get(str(item.label))
                item = item._replace(label=item.label if name else None, label_name=name)
            yield item

    def doubt() -> str | None:
        folders = {name.rpartition("/")[0] for name in names if split_in(name) == "train"}
        if len(folders) > 1:
            return f"It has several versions of the data, in {some_of(sorted(folders))}. Give one."
        return described().meaning.doubt

    rest = f"; not using {some_of(unused)}" * bool(unused)
    return Source(paths, read, doubt, lambda: f"Parquet, with {described().meaning.how}{rest}")


def _describe(paths: list[Path], reading: ReadOptions) -> Described:
    with _opened(paths[0]) as file:
        schema = file.schema_arrow
    found = [field.name for field in schema if _holds_bytes(field)]
    place = find_column(found, reading.image_key, PATH_COLUMNS)
    if place is None and (reading.image_key or len(found) > 1):
        raise UserError(f"{paths[0]} has images in {some_of(found)}. Choose with --image-key.")
    table, column = read_table(paths), found[place or 0]
    meaning = rows.interpret(table, image := table.header.index(column), reading)
    ids = (table.column(x) for x in (table.find(None, ID_COLUMNS), image) if x is not None)
    unique = next((x for x in ids if len(set(x) - {""}) == len(x)), [])
    title = next((table.header[place] for place in meaning.labels.places), "")
    *others, names = sorted((_class_names(path, title) for path in paths), key=len)
    if any(other != names[: len(other)] for other in others):
        meaning = meaning._replace(doubt="Its files number the classes differently. Give one.")
    return Described(meaning, column, unique, {str(i): str(x) for i, x in enumerate(names)})


def _class_names(path: Path, column: str) -> list:
    """Only Hugging Face's files have them."""
    with _opened(path) as file, suppress(LookupError, TypeError, ValueError):
        described = json.loads(file.schema_arrow.metadata[b"huggingface"])
        return list(described["info"]["features"][column]["names"])
    return []


def read_table(paths: Sequence[Path]) -> Table:
    """As text, but for the images' bytes. A column of images has their paths, if it keeps any."""
    parts = []
    for path in paths:
        with _opened(path) as file:
            fields = (x for x in file.schema_arrow if not x.name.startswith("__index_level"))
            parts.append({field.name: _as_text(file, field) for field in fields})
    header = list(dict.fromkeys(name for part in parts for name in part))  # a test may lack labels
    cells = (
        row
        for x in parts
        for row in zip_longest(*(x.get(name, ()) for name in header), fillvalue="")
    )
    return Table(paths[0], "", header, len(header), list(enumerate(map(list, cells), start=1)))


def _as_text(file: Any, field: Any) -> list[str]:
    kind = str(field.type)
    if _holds_bytes(field) and "path: " in kind:
        return [x["path"] or "" if x else "" for x in _read(file, f"{field.name}.path")]
    if "binary" in kind or ("list<" in kind and "label" not in field.name):  # large, and of no use
        return [""] * file.metadata.num_rows
    return list(map(text_of, _read(file, field.name)))


def _read(file: Any, column: str) -> list:
    return file.read([column]).column(0).to_pylist()


def _holds_bytes(field: Any) -> bool:
    kind = str(field.type).replace("large_", "")
    return kind == "binary" or (kind.startswith("struct<") and "bytes: binary" in kind)


def _cells(path: Path, column: str) -> Iterator[Any]:
    with _opened(path) as file:
        if column not in file.schema_arrow.names:
            raise UserError(f"{path} has no column {column}, as the other files do. Move it away.")
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(IMAGES_AT_ONCE, [group], [column], use_threads=False):
                yield from batch.column(0).to_pylist()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    unread.refuse(path)
    try:
        import pyarrow.parquet
    except ImportError:
        advice = 'To read it, run pip install -e ".[parquet]".'
        raise UserError(f"{path} is Parquet. {advice}") from None
    try:
        with path.open("rb") as file:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        cause = str(error).rstrip(".")
        raise UserError(f"Cannot read {path}: {cause}. Download it again.") from None
