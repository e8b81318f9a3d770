"""What a run's best checkpoint says of its validation images, kept for `imgcls audit`."""

import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from imgcls_jax import files
from imgcls_jax.data.dataset import Dataset
from imgcls_jax.errors import UserError

FILE = "held_out.npz"


def write(folder: Path, images: Dataset, probabilities: np.ndarray) -> None:
    with files.atomic(folder / FILE) as draft:
        np.savez(
            draft,
            class_names=images.class_names,
            digests=images.digests,
            probabilities=probabilities.astype(np.float32),
        )


def read(folder: Path) -> tuple[list[str], dict[str, np.ndarray]]:
    """Class names, and mean probabilities by image digest, of a run or of a folder of runs."""
    paths = [*folder.glob(FILE)] or sorted(folder.glob(f"*/{FILE}"))
    if not paths:
        raise UserError(
            f"{folder} has no held-out predictions. Name a finished run that had validation "
            "images, or the folder that --folds wrote."
        )
    names, rows = set(), defaultdict(list)
    for path in paths:
        try:
            with np.load(path) as stored:
                names.add(tuple(stored["class_names"].tolist()))
                for digest, row in zip(stored["digests"], stored["probabilities"], strict=True):
                    rows[str(digest)].append(row)
        except (ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is damaged. --resume writes it anew.") from error
    if len(names) > 1:
        raise UserError(f"The runs in {folder} have different classes. Name one of them.")
    return list(names.pop()), {digest: np.mean(some, axis=0) for digest, some in rows.items()}
