"""Test-time augmentation: the mean of the logits over fixed views of each image."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from imgcls_jax.inference.batches import Classify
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


def tta_logits(classify: Classify, tta: TTA, batch: np.ndarray, plain: Any = None) -> Array:
    """The logits for one batch. `plain` is those of its images as they are, if they are at hand."""
    plain = classify(batch) if plain is None else plain
    if not (views := OTHER_VIEWS[tta]):
        return plain
    pairs = zip(views, _transform(batch, tta), strict=True)
    others = sum(view.weight * classify(pixels) for view, pixels in pairs)
    return (plain + others) / (1 + sum(view.weight for view in views))


@partial(jax.jit, static_argnums=1)
def _transform(images: Array, tta: TTA) -> list[Array]:
    """On the device, so that a batch is read and sent there once for all of its views."""
    _, height, width, _ = images.shape
    padded = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")

    def one(view: View) -> Array:
        start = 1 + view.shift
        shifted = padded[:, start : start + height, start : start + width]
        return shifted[:, :, ::-1] if view.mirrored else shifted

    return [one(view) for view in OTHER_VIEWS[tta]]
