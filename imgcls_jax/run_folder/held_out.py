"""What a run's best checkpoint says of its validation images, kept for `imgcls audit`."""

import zipfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from imgcls_jax.data.dataset import Dataset
from imgcls_jax.errors import UserError
from imgcls_jax.runtime import files

FILE = "held_out.npz"
MOST_CLASSES = 32  # that are kept for an image: its label, and the likeliest others

Opinion = dict[int, float]  # probabilities by class; any that is missing is taken as 0


def likeliest(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(images, 2, kept): the classes that the audit needs, and their probabilities."""
    ranked = probabilities.copy()
    ranked[np.arange(len(labels)), labels] = 2
    kept = min(MOST_CLASSES, ranked.shape[1])
    classes = np.sort(np.argpartition(-ranked, kept - 1, axis=1)[:, :kept])
    return np.stack([classes, np.take_along_axis(probabilities, classes, 1)], 1).astype(np.float32)


def write(folder: Path, images: Dataset, kept: np.ndarray) -> None:
    """`kept` is from `likeliest`."""
    with files.atomic(folder / FILE) as draft:
        np.savez(
            draft,
            class_names=images.class_names,
            digests=images.digests,
            classes=kept[:, 0].astype(np.int32),
            probabilities=kept[:, 1],
        )


def read(folder: Path) -> tuple[list[str], dict[str, Opinion]]:
    """Class names, and the mean opinion by image digest, of a run or of a folder of runs."""
    paths = [*folder.glob(FILE)] or sorted(folder.glob(f"*/{FILE}"))
    if not paths:
        raise UserError(
            f"{folder} has no held-out predictions. Name a finished run that had validation "
            "images, or the folder that --folds wrote."
        )
    names, counts = set(), Counter[str]()
    sums: dict[str, Opinion] = defaultdict(lambda: defaultdict(float))
    for path in paths:
        class_names, *columns = _load(path)
        names.add(tuple(class_names))
        for digest, classes, probabilities in zip(*columns, strict=True):
            counts[digest] += 1
            for place, probability in zip(classes, probabilities, strict=True):
                sums[digest][place] += probability
    if len(names) > 1:
        raise UserError(f"The runs in {folder} have different classes. Name one of them.")
    means = {x: {place: p / counts[x] for place, p in some.items()} for x, some in sums.items()}
    return list(names.pop()), means


def _load(path: Path) -> list[list]:
    try:
        with np.load(path) as stored:
            names, digests, probabilities = (
                stored[x] for x in ("class_names", "digests", "probabilities")
            )
            every_class = np.broadcast_to(np.arange(probabilities.shape[-1]), probabilities.shape)
            classes = stored.get("classes", every_class)  # format 2 has them all
        columns = [x.tolist() for x in (names, digests, classes, probabilities)]
        place = Annotated[int, msgspec.Meta(ge=0, lt=len(names))]
        msgspec.convert(columns, tuple[list[str], list[str], list[list[place]], list[list[float]]])  # type: ignore[valid-type]
        if classes.shape != probabilities.shape or len(classes) != len(digests) or not classes.size:
            raise ValueError("its arrays do not match")
    except (
        ValueError,
        TypeError,
        EOFError,
        LookupError,
        zipfile.BadZipFile,
        msgspec.ValidationError,
    ) as error:
        raise UserError(f"{path} is damaged. --resume writes it anew.") from error
    return columns
