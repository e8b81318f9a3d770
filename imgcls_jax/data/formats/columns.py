"""Columns that are known by their values: the split, and one-hot labels."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from imgcls_jax.data.split_names import split_in, split_named, words_in
from imgcls_jax.errors import some_of
from imgcls_jax.options import ReadOptions

_SPLIT_NAMES = re.compile(r"(\w+ )*(splits?|subset|partition|k?fold)( id| name| type)?")
_MAYBE_SPLIT_NAMES = re.compile(r"(data ?)?set( id| name| type)?|phase|usage|train test")
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}


class SplitColumn(NamedTuple):
    splits: Sequence[str | None] | None = None  # for each row; None where a value is not understood
    doubt: str | None = None
    name: str | None = None


def find_splits(columns: Mapping[str, Sequence[str]], reading: ReadOptions) -> SplitColumn:
    """`columns` are the one that --split-key names, or else all that have no other use."""
    if reading.ignores_splits:
        return SplitColumn()
    found, unclear = {}, []
    for name, values in columns.items():
        counts, words = Counter(values), " ".join(words_in(name))
        is_named = bool(reading.split_key or _SPLIT_NAMES.fullmatch(words))
        meanings = _meanings(name, counts, is_named)
        if meanings:
            found[name] = [meanings[value] for value in values]
        elif is_named or (2 <= len(counts) <= 5 and is_named_like_a_split(name)):
            unclear.append(
                f"The column {name} looks like a split, but its values ({some_of(sorted(counts))}) "
                "are not train, val and test. Write those, or ignore it with --split-key none."
            )
    dividing = {name: x for name, x in found.items() if set(x) != {"train"}}
    if len(set(map(tuple, dividing.values()))) > 1:
        names = " and ".join(dividing)
        return SplitColumn(None, f"The columns {names} give other splits. Choose with --split-key.")
    if not dividing and unclear:
        return SplitColumn(None, unclear[0])
    return next(
        (SplitColumn(splits, None, name) for name, splits in dividing.items()), SplitColumn()
    )


def is_named_like_a_split(name: str) -> bool:
    words = " ".join(words_in(name))
    return bool(
        _SPLIT_NAMES.fullmatch(words) or _MAYBE_SPLIT_NAMES.fullmatch(words) or _flag_of(name)
    )


def _meanings(name: str, counts: Counter[str], is_named: bool) -> dict[str, str | None] | None:
    """The split for each value, if the column is understood."""
    if (flagged := _flag_of(name)) and None not in map(_tick, counts) and all(counts):
        ticked = sum(count for value, count in counts.items() if _tick(value))
        if flagged != "train" and 2 * ticked > counts.total():  # "valid" may mean "not damaged"
            return None
        other = "test" if flagged == "train" else "train"
        return {value: flagged if _tick(value) else other for value in counts}
    if len(counts) > 20:
        return None
    meanings = {value: (split_in if is_named else split_named)(value) for value in counts}
    known = {split for split in meanings.values() if split}
    # One such word among others may be a name, as a train is among vehicles.
    is_split = len(known) > 1 or (known and (is_named or all(meanings[x] for x in counts if x)))
    return meanings if is_split else None


def _flag_of(name: str) -> str | None:
    """The split that a column such as is_valid or "test" ticks."""
    return split_named(" ".join(word for word in words_in(name) if word not in ("is", "in", "for")))


def ticks(values: Sequence[str]) -> np.ma.MaskedArray | None:
    """A column of 0 and 1, or of their like, as booleans. A few other cells are masked."""
    flags = {value: _tick(value) for value in set(values)}
    odd = np.array([flags[value] is None for value in values])
    if not any(values) or odd.mean() > 0.2:
        return None
    return np.ma.masked_array([bool(flags[value]) for value in values], odd)


def _tick(cell: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".") or 0))
    except ValueError:
        return _FLAGS.get(cell.lower())


def one_hot_set(columns: Mapping[int, np.ndarray]) -> list[int]:
    """The most columns, side by side, of which each row ticks one. A few rows may tick none."""
    best: list[int] = []
    for start in columns:
        total, end = np.zeros(len(columns[start]), int), start
        while end in columns and (more := total + columns[end]).max() <= 1:
            total, end = more, end + 1
        if end - start > max(1, len(best)) and total.mean() >= 0.9:
            best = list(range(start, end))
        if len(best) >= max(columns) - start:
            break
    return best
