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
    """`smoothing` is the share of each label that is spread over all classes.

    `class_weights` has a factor for each class, in the order that `imgcls inspect` lists them. Each
    multiplies the loss of that class's images.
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
