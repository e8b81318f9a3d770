"""What a table's columns say of each row: its label, split and group."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from imgcls_jax.data.formats import columns
from imgcls_jax.data.formats.label_column import Labels, likely_labels, named_labels
from imgcls_jax.data.formats.table import Table
from imgcls_jax.data.labels import doubt_of_several, doubt_of_spelling
from imgcls_jax.data.source import Example, Problem
from imgcls_jax.errors import some_of
from imgcls_jax.options import ReadOptions


class Meaning(NamedTuple):
    table: Table
    image: int  # the place of the images' column
    labels: Labels
    is_guess: bool  # the labels' column is known only by its values
    splits: Sequence[str | None] | None
    groups: Sequence[str | None]
    doubt: str | None
    how: str


def interpret(table: Table, image: int, reading: ReadOptions, *, guess: bool = True) -> Meaning:
    group, split = (table.find(key) for key in (reading.group_key, reading.split_column))
    named = named_labels(table, image, reading.label_key)
    keys = {reading.group_key: group, reading.split_column: split}
    absent = [key for key, place in keys.items() if key and place is None]
    unused = sorted(set(range(table.width)) - {image, group, *(named.places if named else ())})
    candidates = {table.titles[x]: table.column(x) for x in (unused if split is None else [split])}
    found = columns.find_splits(candidates, reading)
    free = [x for x in unused if x != split and not columns.is_named_like_a_split(table.titles[x])]
    free = [x for x in free if table.titles[x] != found.name and guess and not reading.label_key]
    labels = named or likely_labels(table, image, free)
    kinds = set(filter(None, labels.values))
    doubt = f"It has no column called {absent[0]}. {table.columns_in_words}" if absent else None
    doubt = doubt or labels.doubt or found.doubt or doubt_of_labels(kinds)
    roles = {
        "images": table.titles[image],
        "labels": some_of(table.titles[x] for x in labels.places),
        "splits": found.name,
        "groups": None if group is None else table.titles[group],
    }
    how = ", ".join(f"{role} in column {title}" for role, title in roles.items() if title)
    groups = [None] * len(table.rows) if group is None else table.column(group)
    return Meaning(table, image, labels, not named, found.splits, groups, doubt, how)


def doubt_of_labels(labels: set[str]) -> str | None:
    return doubt_of_spelling(labels) or doubt_of_several(labels)


def labelled(meaning: Meaning, images: Iterable[Example | Problem]) -> Iterator[Example | Problem]:
    """`images` has one for each row. Its split stands unless the table has a column for that."""
    table, why = meaning.table, meaning.labels.why_unlabelled
    for row, image in enumerate(images):
        side, group = meaning.splits[row] if meaning.splits else image.split, meaning.groups[row]
        if any(table.rows[row][1][table.width :]):
            reason = f"has more cells than the header; quote any {table.delimiter!r}"
            yield Problem(table.place_of(row), reason)
        elif side is None:
            yield Problem(table.place_of(row), "has a split other than train, val or test")
        elif isinstance(image, Problem):
            yield image._replace(split=side)
        elif group == "":
            yield Problem(table.place_of(row), "has no group", side)
        else:
            label = meaning.labels.values[row]
            yield Example(image.id, image.image, label, side, why_unlabelled=why, group=group)
