"""A loss with the usual options. Set them with `partial`."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from imgcls_jax.data.batch import PerExample
from imgcls_jax.errors import UserError

__all__ = ["cross_entropy"]


def cross_entropy(
    logits: Float[Array, "n classes"],
    labels: Float[Array, "n classes"],
    *,
    smoothing: float = 0,
    class_weights: Sequence[float] | Literal["balanced"] | None = None,
) -> Float[Array, " n"]:
    """Softmax cross-entropy, with label smoothing and class weights.

    Args:
        logits, labels: The model's outputs, and one-hot or mixed labels.
        smoothing: The share of each label that is spread over all classes (Szegedy et al., 2016,
            arXiv:1512.00567).
        class_weights: A factor for the loss of each class's images, in the order that
            `imgcls inspect` lists the classes. "balanced" gives every class the same total weight
            in the training set, as in scikit-learn.

    Returns:
        The loss of each image.

    Example:
        Experiment(..., loss=partial(losses.cross_entropy, smoothing=0.1))
    """
    losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(labels, smoothing))
    if class_weights is None:
        return losses
    if isinstance(class_weights, str):
        raise UserError(
            "class_weights must be a list with a value for each class. Only an experiment's "
            'loss=partial(losses.cross_entropy, class_weights="balanced") can count them for you.'
        )
    if len(class_weights) != labels.shape[-1]:
        raise UserError(
            f"class_weights has {len(class_weights)} values, but the data has "
            f"{labels.shape[-1]} classes."
        )
    return losses * jnp.sum(labels * jnp.asarray(class_weights)[None], axis=-1)


def with_counted_classes(loss: PerExample, labels: np.ndarray, num_classes: int) -> PerExample:
    """`loss`, with weights for these labels in place of `class_weights="balanced"`."""
    wanted = loss.keywords.get("class_weights") if isinstance(loss, partial) else None
    if not isinstance(wanted, str) or wanted != "balanced":
        return loss
    counts = np.bincount(labels, minlength=num_classes)
    weights = len(labels) / np.count_nonzero(counts) / np.maximum(counts, 1)
    return partial(loss, class_weights=np.where(counts, weights, 1).tolist())  # type: ignore[call-arg]
