"""What a prediction rests on, by occlusion (Zeiler and Fergus, 2014, arXiv:1311.2901).

It needs only logits, so it serves every kind of network and every stored run alike.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, UInt8
from scipy.special import logsumexp, softmax

from imgcls_jax.errors import UserError, some_of
from imgcls_jax.evaluation.inputs import outputs_for
from imgcls_jax.inference.batches import (
    compute_logits,
    inference_batch_size,
)
from imgcls_jax.options import ReadOptions
from imgcls_jax.run_folder.run import Run

MOST_STEPS = 16


@dataclass(frozen=True)
class Explanation:
    """An image as the model saw it, a class with its probability, and where the evidence lies.

    Attributes:
        evidence: For each pixel, how much the part around it adds to the class's log-odds. It is
            negative where that part speaks against the class.
    """

    id: str
    image: UInt8[np.ndarray, "h w c"]
    label: str
    confidence: float
    evidence: Float[np.ndarray, "h w"]


def explain(
    run: Run,
    *paths: str | Path,
    label: str | None = None,
    steps: int = 7,
    reading: ReadOptions | None = None,
) -> Iterator[Explanation]:
    """Find the parts of each image that its prediction rests on.

    Args:
        run: From `run` or `open_run`.
        paths: Images, folders, TFRecords or any other data.
        label: The class to explain. None: the one that is predicted.
        steps: A box is moved over the image in this many steps each way, with two predictions
            at each place. More steps make the box smaller.
        reading: How to read the data. None: as the run read its own.

    Returns:
        An iterator with `id`, `image`, `label`, `confidence` and `evidence` for each image.
    """
    if not 2 <= steps <= MOST_STEPS:
        raise UserError(f"--steps must be from 2 to {MOST_STEPS}, not {steps}.")
    if label is not None and label not in run.class_names:
        raise UserError(f"The run has no class {label!r}. It has {some_of(run.class_names, 20)}.")
    outputs = outputs_for(run, run.classify, paths, reading)
    size = inference_batch_size(run.image_shape, 2 * steps**2)
    return (
        explain_image(run, id, image, label or run.class_names[logits.argmax()], steps, size)
        for id, image, logits in outputs
    )


def explain_image(
    run: Run, id: str, image: np.ndarray, label: str, steps: int, batch_size: int
) -> Explanation:
    """What is hidden gets the image's mean colour.

    Hiding a box finds nothing where the evidence is repeated, as in a field of flowers. So each box
    is also shown alone.
    """
    rows, columns = (_windows(side, steps) for side in image.shape[:2])
    boxes = np.array([np.outer(row, column) for row in rows for column in columns])
    hidden = np.concatenate([np.zeros_like(boxes[:1]), boxes, ~boxes])[..., None]
    covered = np.where(hidden, image.mean((0, 1)).astype(np.uint8), image)
    logits = compute_logits(run.classify, covered, batch_size)
    place = run.class_names.index(label)
    odds = logits[:, place] - logsumexp(np.delete(logits, place, axis=1), axis=1)
    without, alone = odds[1:].reshape(2, steps, steps)
    # A dull box is the baseline, since a blank image may happen to look like any class.
    shares = (odds[0] - without + alone - np.quantile(alone, 0.25)) / 2
    # Each pixel gets the mean of the boxes that cover it.
    evidence = (rows / rows.sum(0)).T @ shares @ (columns / columns.sum(0))
    return Explanation(id, image, label, float(softmax(logits[0])[place]), evidence)


def _windows(side: int, steps: int) -> Bool[np.ndarray, "steps side"]:
    """Each overlaps the next by half."""
    edges, pixels = np.linspace(0, side, steps + 2)[:, None], np.arange(side)
    return (np.floor(edges[:-2]) <= pixels) & (pixels < np.ceil(edges[2:]))
