"""Augmentation of colours."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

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
        grey = jnp.sum(images * jnp.array([[[LUMA]]]), -1, keepdims=True)
        images = grey + (images - grey) * (1 + saturation * draws[2])
    mean = grey.mean((1, 2), keepdims=True)
    return batch.replace(images=jnp.clip(mean + (images - mean) * (1 + contrast * draws[1]), 0, 1))
