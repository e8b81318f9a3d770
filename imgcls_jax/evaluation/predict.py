"""Predictions and embeddings for any number of images, in constant memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import softmax

from imgcls_jax.errors import UserError
from imgcls_jax.evaluation.inputs import outputs_for
from imgcls_jax.evaluation.tta import tta_logits
from imgcls_jax.options import TTA, ReadOptions
from imgcls_jax.run_folder.run import Run


@dataclass(frozen=True)
class Prediction:
    """An image's path or id, with its likeliest classes first, and their probabilities."""

    id: str
    labels: tuple[str, ...]
    confidences: tuple[float, ...]


def predict(
    run: Run,
    *paths: str | Path,
    top_k: int = 1,
    tta: TTA = "off",
    reading: ReadOptions | None = None,
) -> Iterator[Prediction]:
    """Classify images, read and resized as the run's own were.

    Args:
        run: From `run` or `open_run`.
        paths: Images, folders, TFRecords or any other data.
        top_k: How many classes to give for each image.
        tta: The test-time augmentation.
        reading: How to read the data. None: as the run read its own.

    Returns:
        An iterator with `id`, `labels` and `confidences` for each image, in order.

    Raises:
        UserError: For all bad inputs together, after the good ones, unless `reading.skip_bad`.
    """
    if not 1 <= top_k <= len(run.class_names):
        raise UserError(f"--top-k must be from 1 to {len(run.class_names)}, not {top_k}.")
    outputs = outputs_for(run, partial(tta_logits, run.classify, tta), paths, reading)
    return (_ranked(run, id, logits, top_k) for id, _, logits in outputs)


def _ranked(run: Run, id: str, logits: np.ndarray, top_k: int) -> Prediction:
    probabilities, names = softmax(logits.astype(float)), run.config["class_names"]
    likeliest = np.argsort(-probabilities, kind="stable")[:top_k]
    labels = tuple(names[place] for place in likeliest)
    return Prediction(id, labels, tuple(probabilities[likeliest].tolist()))


def embed(
    run: Run, *paths: str | Path, reading: ReadOptions | None = None
) -> Iterator[tuple[str, np.ndarray]]:
    """Compute embeddings, which are what the model's last layer gets, for search or clustering.

    Args:
        run, paths, reading: As for `predict`.

    Returns:
        An iterator with each image's id and its vector, in order.

    Example:
        vectors = dict(embed(open_run("runs/train/TIME"), "photos"))
    """
    return ((id, vector) for id, _, vector in outputs_for(run, run.embed, paths, reading))
