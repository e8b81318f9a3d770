"""The list of images that --leave-out keeps out of training."""

import re
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np

from imgcls_jax.data.dataset import UNLABELLED, Dataset
from imgcls_jax.data.formats.table import PATH_COLUMNS, read_table
from imgcls_jax.data.walking import is_image
from imgcls_jax.errors import UserError
from imgcls_jax.runtime.text import unguard


def listed_images(path: str | Path) -> frozenset[str]:
    """The ids in the list, as they are written."""
    table = read_table(Path(path).expanduser(), exact=True)
    place = table.find(None, PATH_COLUMNS)
    if place is None and table.rows:
        place = next((i for i, x in enumerate(table.rows[0][1]) if is_image(x.strip())), None)
    if place is None:
        raise UserError(f"{path} has no column called id or path. {table.columns_in_words}")
    return frozenset(unguard(cell) for cell in table.column(place) if cell.strip())


def ids_in(dataset: Dataset, listed: frozenset[str]) -> frozenset[str]:
    """The data's own ids for those `listed`, which a spreadsheet may have spelled otherwise."""
    if not listed:
        return listed
    ids = {*dataset.ids, *(problem.id for problem in dataset.problems)}
    others = set(map(_loosely, listed - ids))
    found = (listed & ids) | {id for id in (ids if others else ()) if _loosely(id) in others}
    if not found:
        raise UserError(f"{dataset.name} has none of the images to leave out. Is it their data?")
    return frozenset(found)


def are_listed(dataset: Dataset, ids: frozenset[str]) -> np.ndarray:
    return np.array([id in ids for id in dataset.ids], bool)


def without_listed_faults(dataset: Dataset, ids: frozenset[str]) -> Dataset:
    """An unreadable or unlabelled image is no error once the user has listed it."""
    if not ids:
        return dataset
    problems = tuple(problem for problem in dataset.problems if problem.id not in ids)
    is_kept = (dataset.labels != UNLABELLED) | ~are_listed(dataset, ids)
    return replace(dataset.select(is_kept), problems=problems)


def _loosely(id: str) -> str:
    text = unicodedata.normalize("NFC", id).encode(errors="backslashreplace").decode()
    return re.sub(r"\s+", " ", text.replace("\\", "/")).strip().lstrip("' ")
