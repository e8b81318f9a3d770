"""A loss with the usual options. Set them with `partial`."""

from collections.abc import Sequence

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from imgcls_jax.errors import UserError


def cross_entropy(
    logits: Float[Array, "n classes"],
    labels: Float[Array, "n classes"],
    *,
    smoothing: float = 0,
    class_weights: Sequence[float] | None = None,
) -> Float[Array, " n"]:
    """Softmax cross-entropy, with label smoothing and class weights.

    Args:
        logits, labels: The model's outputs, and one-hot or mixed labels.
        smoothing: The share of each label that is spread over all classes (Szegedy et al., 2016,
            arXiv:1512.00567).
        class_weights: A factor for the loss of each class's images, in the order that
            `imgcls inspect` lists the classes.

    Returns:
        The loss of each image.

    Example:
        Experiment(..., loss=partial(losses.cross_entropy, smoothing=0.1))
    """
    losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(labels, smoothing))
    if class_weights is None:
        return losses
    if len(class_weights) != labels.shape[-1]:
        raise UserError(
            f"class_weights has {len(class_weights)} values, but the data has "
            f"{labels.shape[-1]} classes."
        )
    return losses * jnp.sum(labels * jnp.asarray(class_weights)[None], axis=-1)
