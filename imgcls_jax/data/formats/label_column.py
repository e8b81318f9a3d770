"""Which of a table's columns hold the labels."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from imgcls_jax.data.formats import columns
from imgcls_jax.data.formats.table import Table, simple
from imgcls_jax.data.split_names import split_named, words_in
from imgcls_jax.errors import some_of
from imgcls_jax.runtime.text import unguard

LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "target", "classid")
_ATTRIBUTES = re.compile(
    r"(author|licen[sc]e|source|url|photograph(er)?|camera|date|format|mode|sex|gender|note|comment"
    r"|credit|caption|annotator|ext(ension)?|file|mime|site|view|width|height|size|reason)s?"
)
_GROUPS = re.compile(r"(patient|lesion|subject|user|study|case|series|video|group)(id)?")


class Labels(NamedTuple):
    values: Sequence[str | None]
    places: Sequence[int]  # of the columns that they come from
    why_unlabelled: str = "has an empty label"
    doubt: str | None = None


def named_labels(table: Table, image: int, key: str | None) -> Labels | None:
    """From the column `key`, or one with a usual name, or one-hot columns."""
    place = table.find(key, LABEL_COLUMNS)
    if not table.header and table.width == 2:
        place = 1 - image
    ticked = _ticked(table, image)
    one_hot = columns.one_hot_set({x: values.data for x, values in ticked.items()})
    classes = [table.header[x] for x in one_hot]
    if all(map(split_named, classes)):
        one_hot = []
    is_one_of_them = place in one_hot and len(one_hot) > 2
    if one_hot and not key and (place is None or is_one_of_them):
        rows = np.ma.column_stack([ticked[x] for x in one_hot])
        is_clear = rows.data.any(1) & ~np.ma.getmaskarray(rows).any(1)
        values = [
            classes[x] if ok else None for x, ok in zip(rows.data.argmax(1), is_clear, strict=True)
        ]
        return Labels(values, one_hot, f"does not have one 1, and else 0, under {some_of(classes)}")
    if place is None:
        return None
    labels = _in_column(table, place)
    if is_one_of_them:
        return labels._replace(
            doubt=f"{table.header[place]} is one of the one-hot columns {some_of(classes)}, which "
            "together give the classes. Leave out --label-key to read them all."
        )
    return labels._replace(places=[place, *one_hot])


def likely_labels(table: Table, image: int, places: Collection[int]) -> Labels:
    """From the only one of the columns `places` whose values could be classes."""
    readings: dict[bytes, int] = {}
    for place in places:
        values = table.column(place)
        is_alone = table.width == 2 and len(set(values)) < len(values)
        if not could_be_classes(values, repeats=1 if is_alone else 2):
            continue
        if is_alone or not is_attribute(table.titles[place]) or not table.header:
            # A class's number and its name sort the rows alike, and the name says more.
            numbers: dict[str, int] = {}
            sorting = np.array([numbers.setdefault(x, len(numbers)) for x in values]).tobytes()
            if sorting not in readings or not values[0].isdecimal():
                readings[sorting] = place
    titles = [table.titles[place] for place in readings.values()]
    if len(titles) == 1 and not _GROUPS.fullmatch(simple(titles[0])):
        return _in_column(table, *readings.values())
    ticked = _ticked(table, image)
    why = f"has no label column among {some_of(table.titles, 20)}; name it with --label-key"
    doubt = None
    if len(ticked) > 1 and (sum(ticked.values(), np.zeros(1)) > 1).any():
        doubt = (
            f"Some rows of {table.path.name} tick several columns, but multi-label data is not "
            f"supported. {table.columns_in_words} To learn one of them, name it with --label-key."
        )
    elif len(titles) > 1:
        doubt = (
            f"The labels could be any of the columns {some_of(titles, 20)} of {table.path.name}. "
            f"{table.columns_in_words} Choose with --label-key. If one says whose image it is, "
            "such as a patient's, name that with --group-key."
        )
    return Labels([None] * len(table.rows), [], why, doubt)


def could_be_classes(values: Sequence[str], repeats: int = 2) -> bool:
    kinds = set(values) - {""}
    is_measured = any(re.fullmatch(r"-?\d*[.,]\d+", str(label_in(x))) for x in kinds)
    is_few = 2 <= len(kinds) <= len(values) / repeats
    return is_few and not is_measured and not all(map(split_named, kinds))


def is_attribute(title: str) -> bool:
    """Such as camera_model, which describes an image but is seldom what is to be learned."""
    return any(map(_ATTRIBUTES.fullmatch, words_in(title)))


def label_in(cell: str) -> str | None:
    if re.fullmatch(r"#(N/A|NAME\?|[A-Z/0]+!)", cell):  # a formula that failed
        return None
    # A column of whole numbers that has a gap, or has been formatted, is saved as 1.0, 2.0, ...
    whole = re.fullmatch(r"(-?\d+)[.,]0{1,2}", cell)
    return whole[1] if whole else unicodedata.normalize("NFC", unguard(cell)) or None


def _in_column(table: Table, place: int) -> Labels:
    return Labels(list(map(cache(label_in), table.column(place))), [place])


def _ticked(table: Table, image: int) -> dict[int, np.ma.MaskedArray]:
    ticks = {x: columns.ticks(table.column(x)) for x in range(len(table.header)) if x != image}
    return {x: values for x, values in ticks.items() if values is not None}
