"""Test-time augmentation: the mean of the logits over fixed views of each image."""

from functools import partial
from typing import NamedTuple

import numpy as np

from imgcls_jax.data.dataset import Dataset
from imgcls_jax.inference import Classify, Logits, compute_logits
from imgcls_jax.options import TTA


class View(NamedTuple):
    mirrored: bool
    shift: int  # pixels along the diagonal
    weight: float  # beside 1 for the image as it is


# Stored runs name these, so an entry must never change.
OTHER_VIEWS: dict[TTA, list[View]] = {
    "off": [],
    "flip": [View(True, 0, 1)],
    "flip_and_shift": [
        View(True, 0, 1),
        *(View(mirrored, shift, 0.5) for mirrored in (False, True) for shift in (-1, 1)),
    ],
}


def with_views(
    plain: Logits,
    classify: Classify,
    images: Dataset | np.ndarray,
    tta: TTA,
    batch_size: int | None = None,
) -> Logits:
    """`plain` is the logits of the images as they are."""
    views = OTHER_VIEWS[tta]
    total = plain + sum(
        view.weight * compute_logits(partial(_classify, classify, view), images, batch_size)
        for view in views
    )
    return total / (1 + sum(view.weight for view in views))


def _classify(classify: Classify, view: View, images: np.ndarray) -> Logits:
    (_, height, width, _), start = images.shape, 1 + view.shift
    padded = np.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    shifted = padded[:, start : start + height, start : start + width]
    return classify(shifted[:, :, ::-1] if view.mirrored else shifted)
