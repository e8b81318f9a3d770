"""Pixels in a table: in columns of their own, as in MNIST's CSVs, or all in one cell."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from imgcls_jax.data.formats.delimited import FEWEST_PIXELS
from imgcls_jax.data.formats.pixels import (
    RAW_SHAPE_ADVICE,
    full_scale,
    likely_shape,
    possible_shapes,
    to_uint8,
    unflatten,
)
from imgcls_jax.data.formats.table import Table
from imgcls_jax.data.source import Example, Problem
from imgcls_jax.data.walking import is_image
from imgcls_jax.errors import UserError
from imgcls_jax.options import ReadOptions

_NUMBERS = re.compile(rf"\[?\s*([-\d.,eE+]+\s+){{{FEWEST_PIXELS - 1}}}")


def find_pixels(table: Table, key: str | None) -> int | None:
    """`read_table` has joined any columns of pixels into one."""
    cells = table.rows[len(table.rows) // 2][1] if table.rows else []
    places = [x for x, cell in enumerate(cells) if _NUMBERS.match(cell)]
    if key:
        return next((x for x in places if x == table.find(key)), None)
    return places[0] if places and not any(map(is_image, cells)) else None


def images_in(table: Table, place: int, reading: ReadOptions) -> tuple[Table, list]:
    """An image for each row. The table gains a column if the labels were among the pixels."""
    parsed = list(map(_numbers, table.column(place)))
    ((size, _),) = Counter(map(len, parsed)).most_common(1)
    is_whole = [len(numbers) == size for numbers in parsed]
    flat = np.stack([x for x, ok in zip(parsed, is_whole, strict=True) if ok])
    del parsed
    if not possible_shapes(size, reading.raw_shape) and possible_shapes(
        size - 1, reading.raw_shape
    ):
        end = _end_with_labels(flat)
        labels, flat = iter(flat[:, end]), np.delete(flat, end, axis=1)
        rows = [
            (line, [*cells[: table.width], f"{next(labels):g}" if ok else ""])
            for (line, cells), ok in zip(table.rows, is_whole, strict=True)
        ]
        header = [*table.titles[:place], "pixels", *table.titles[place + 1 :], "label"]
        table = replace(table, header=header, width=table.width + 1, rows=rows)
    try:
        if not (shape := likely_shape(flat, reading.raw_shape)):
            raise ValueError(f"its rows have {flat.shape[1]} pixels; give {RAW_SHAPE_ADVICE}")
        images = iter(unflatten(to_uint8(flat, full_scale([flat])), shape))
    except ValueError as error:
        raise UserError(f"Cannot use {table.path}: {error}.") from None
    reason = f"does not have {size:,} numbers for its pixels"
    return table, [
        Example(table.place_of(row), next(images)) if ok else Problem(table.place_of(row), reason)
        for row, ok in enumerate(is_whole)
    ]


def _numbers(cell: str) -> np.ndarray:
    text = cell.strip("[]").replace(", ", " ").replace(",", ".")
    try:
        if "." not in text:  # whole numbers are parsed five times as fast
            return np.fromstring(text, np.int32, sep=" ").astype(np.float32)
        return np.fromstring(text, np.float32, sep=" ")
    except ValueError:
        return np.zeros(0, np.float32)


def _end_with_labels(flat: np.ndarray) -> int:
    """A pixel is like the one next to it, and a label is not."""

    def difference(a: np.ndarray, b: np.ndarray) -> float:
        return np.abs(a - b).sum() / (np.abs(a).sum() + np.abs(b).sum() + 1)

    return 0 if difference(*flat[:, :2].T) >= difference(*flat[:, -2:].T) else -1
