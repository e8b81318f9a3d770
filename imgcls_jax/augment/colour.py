"""Augmentation of colours."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from imgcls_jax.data.batch import Batch

LUMA = (0.299, 0.587, 0.114)


def colour_jitter(
    key: PRNGKeyArray,
    batch: Batch,
    *,
    brightness: float = 0.2,
    contrast: float = 0.2,
    saturation: float = 0.2,
    hue: float = 0,
) -> Batch:
    """Change the brightness, contrast, saturation and hue of each image at random.

    Args:
        key, batch: A random key and the batch, as the training step gives them.
        brightness, contrast, saturation: Each is scaled by 1 plus or minus at most this much.
        hue: The largest turn of the colour wheel, from 0 to 0.5. Grey images have no saturation
            or hue to change.

    Returns:
        The batch with new images.
    """
    draws = jax.random.uniform(key, (4, len(batch.images), 1, 1, 1), minval=-1, maxval=1)
    images = grey = batch.images * (1 + brightness * draws[0])
    if images.shape[-1] == 3:
        if hue:  # a rotation about the grey axis of the RGB cube
            angle = 2 * jnp.pi * hue * draws[3]
            axis = images.mean(-1, keepdims=True)
            across = (jnp.roll(images, 1, -1) - jnp.roll(images, -1, -1)) / 3**0.5
            images = axis + (images - axis) * jnp.cos(angle) + across * jnp.sin(angle)
        grey = luma(images)
        images = grey + (images - grey) * (1 + saturation * draws[2])
    mean = grey.mean((1, 2), keepdims=True)
    return batch.replace(images=jnp.clip(mean + (images - mean) * (1 + contrast * draws[1]), 0, 1))


def greyscale(key: PRNGKeyArray, batch: Batch, *, probability: float = 0.2) -> Batch:
    """Random greyscale: take the colour out of some images. They keep their number of channels.

    Args:
        key, batch: A random key and the batch, as the training step gives them.
        probability: The chance for each image.

    Returns:
        The batch with new images.
    """
    chosen = jax.random.bernoulli(key, probability, (len(batch.images), 1, 1, 1))
    return batch.replace(images=jnp.where(chosen, luma(batch.images), batch.images))


def luma(images: Float[Array, "... c"]) -> Float[Array, "... 1"]:
    """The brightness of RGB, as the eye sees it. For other channels it is their mean."""
    if images.shape[-1] != 3:
        return images.mean(-1, keepdims=True)
    return jnp.sum(images * jnp.array(np.array(LUMA, "f", ndmin=images.ndim)), -1, keepdims=True)
