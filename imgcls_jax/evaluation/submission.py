"""A contest's answer, with the header, the ids and the order of its sample submission."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import softmax

from imgcls_jax.data.formats.label_column import LABEL_COLUMNS, label_in
from imgcls_jax.data.formats.table import (
    PATH_COLUMNS,
    Table,
    is_index,
    read_table,
    simple,
)
from imgcls_jax.data.source import Example, Problem
from imgcls_jax.errors import UserError, some_of
from imgcls_jax.evaluation.inputs import outputs_of
from imgcls_jax.evaluation.submission_images import find_test_images, places_of
from imgcls_jax.evaluation.tta import tta_logits
from imgcls_jax.options import TTA, ReadOptions
from imgcls_jax.run_folder.run import Run
from imgcls_jax.runtime import terminal
from imgcls_jax.runtime.text import unguard

_PREFIX = "(c|p|is|has|class|label|prob|probability|pred|target)?"  # as in c0 and prob_cat

Answers = dict[int, Callable[[np.ndarray], str]]  # for each column, a cell from the probabilities


def submission(
    run: Run,
    sample: str | Path,
    images: str | Path | None = None,
    *,
    probabilities: bool = False,
    tta: TTA = "off",
    reading: ReadOptions | None = None,
) -> list[list[str]]:
    """Fill in a contest's sample submission, with labels or with probabilities as it has them.

    Args:
        run: From `run` or `open_run`.
        sample: The table to fill in.
        images: Any data that has the test images. None: they are looked for beside `sample`.
        probabilities: With two classes, give a probability even if the sample has 0s and 1s.
        tta, reading: As for `predict`.

    Returns:
        The header, and then the cells of each row.

    Raises:
        UserError: If any id has no image that can be read.
    """
    table = read_table(Path(sample).expanduser(), exact=True)
    if not table.header or not table.rows or table.width < 2:
        raise UserError(f"{sample} needs a header and rows, with an id and a column to fill in.")
    key = _id_column(table)
    answers = _answers(table, key, run.class_names, probabilities)
    ids = [unguard(cell.strip()) for cell in table.column(key)]
    named = reading.image_key if reading else None
    source, names = find_test_images(table, key, images, run.reading_with(reading), named)
    places = places_of(ids, names, source)
    wanted = set(places)

    def read() -> Iterator[Example | Problem]:
        return (item for place, item in enumerate(source.read()) if place in wanted)

    outputs = outputs_of(run, partial(tta_logits, run.classify, tta), [replace(source, read=read)])
    logits = dict(zip(sorted(wanted), [row for _, _, row in outputs], strict=True))
    rows = [cells[: table.width] for _, cells in table.rows]
    for cells, place in zip(rows, places, strict=True):
        chances = softmax(logits[place].astype(float))
        for column, answer in answers.items():
            cells[column] = answer(chances)
    return [table.header, *rows]


def _id_column(table: Table) -> int:
    """The one whose values differ most, and of those the one with a usual name, or the first."""
    usual = table.find(None, ("imageid", *PATH_COLUMNS))

    def rank(place: int) -> tuple:
        cells = table.column(place)
        is_unusual = is_index(table.header[place]), place != usual
        return _is_fraction(cells[0]), -len(set(cells)), is_unusual

    return min(range(table.width), key=rank)


def _is_fraction(cell: str) -> bool:
    return bool(re.fullmatch(r"\s*([01]?[.,]\d+|\d(?=[eE]-))([eE][-+]\d+)?\s*", cell))


def _answers(table: Table, key: int, classes: Sequence[str], wants_probability: bool) -> Answers:
    def probability(of: int) -> Callable[[np.ndarray], str]:
        return lambda probabilities: f"{probabilities[of]:.9g}"

    def class_of(title: str) -> int | None:
        if title.strip() in classes:
            return classes.index(title.strip())
        found = [
            i for i, x in enumerate(classes) if re.fullmatch(_PREFIX + simple(x), simple(title))
        ]
        return found[0] if len(found) == 1 else None

    def is_copied(place: int) -> bool:
        """Another id."""
        cells = table.column(place)
        are_ids = len(set(cells)) == len(cells) > 10 and not _is_fraction(cells[0])
        return is_index(table.header[place]) or (are_ids and table.width > 2)

    places = [x for x in range(table.width) if x != key and not is_copied(x)]
    named = {place: class_of(table.header[place]) for place in places}
    if len(places) > 1 and sorted(named.values(), key=str) == sorted(range(len(classes)), key=str):
        return {place: probability(of or 0) for place, of in named.items()}
    if len(places) != 1:
        raise UserError(
            f"{table.path} has neither one column to fill in, nor one for each class. "
            f"{table.columns_in_words} The run's classes are {some_of(classes, 20)}."
        )
    (place,) = places
    cells, title = set(table.column(place)), table.header[place]
    given = {label_in(cell.strip()) for cell in cells} - {None, *classes}
    is_named = named[place] is not None and simple(title) not in LABEL_COLUMNS
    has_fractions = any(map(_is_fraction, cells)) or simple(title).startswith("prob")
    if wants_probability and len(classes) > 2:
        raise UserError(f"One column cannot hold the probabilities of {len(classes)} classes.")
    if len(classes) == 2 and (wants_probability or has_fractions or is_named):
        of = 1 if named[place] is None else named[place] or 0
        terminal.say(f"Filling in {title} with the probability of the class {classes[of]}.")
        return {place: probability(of)}
    note = f" The sample has {some_of(sorted(map(str, given)))}, which the run has not."
    note = note * bool(given) + " For a probability, add --probabilities." * (len(classes) == 2)
    terminal.say(f"Filling in {title} with labels, such as {classes[0]}.{note}")
    # As the training table spelled them, unless a spreadsheet would run that.
    texts = [re.sub(r"^(?=\s*([=@]|[+-].*[(|!]))", "'", name) for name in classes]
    return {place: lambda probabilities: texts[probabilities.argmax()]}
