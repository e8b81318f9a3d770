"""Augmentations that cover part of an image, or blend it with its neighbour in the batch."""

from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from imgcls_jax.augment.geometry import random_box
from imgcls_jax.data.batch import Batch
from imgcls_jax.layers import mode


def cutout(key: PRNGKeyArray, batch: Batch, *, size: float = 0.5, value: float = 0.5) -> Batch:
    """Cutout: paint over a random box (DeVries and Taylor, 2017, arXiv:1708.04552).

    Args:
        key, batch: A random key and the batch, as the training step gives them.
        size: The box's sides, as a fraction of the image's.
        value: The paint, from 0 for black to 1 for white.

    Returns:
        The batch with new images.
    """
    inside = _boxes(key, batch, jnp.full(len(batch.images), size))
    return batch.replace(images=jnp.where(inside, value, batch.images))


def random_erasing(
    key: PRNGKeyArray,
    batch: Batch,
    *,
    probability: float = 0.5,
    area: tuple[float, float] = (0.02, 0.4),
    aspect: float = 1 / 0.3,
) -> Batch:
    """Random erasing: fill a box with noise (Zhong et al., 2020, arXiv:1708.04896).

    Args:
        key, batch: A random key and the batch, as the training step gives them.
        probability: The chance for each image.
        area: The smallest and largest fraction of the image that the box covers.
        aspect: The largest factor by which the box's aspect ratio differs from the image's.

    Returns:
        The batch with new images.
    """
    box_key, choice_key, noise_key = jax.random.split(key, 3)
    draws = jax.random.uniform(box_key, (len(batch.images), 4))
    sizes, offsets = jax.vmap(partial(random_box, area=area, aspect=aspect), out_axes=1)(draws)
    inside = _mask(batch, 0.5 + offsets[..., None], sizes)
    inside &= jax.random.bernoulli(choice_key, probability, (len(inside), 1, 1, 1))
    noise = jax.random.bits(noise_key, batch.images.shape, jnp.uint8) / 255
    return batch.replace(images=jnp.where(inside, noise, batch.images))


def mixup(key: PRNGKeyArray, batch: Batch, *, alpha: float = 0.2) -> Batch:
    """Mixup: blend pairs of images, and their labels (Zhang et al., 2018, arXiv:1710.09412).

    Args:
        key, batch: A random key and the batch, as the training step gives them.
        alpha: The partner's share is drawn from Beta(alpha, alpha). Higher values mix more.

    Returns:
        The batch with new images and soft labels.
    """
    share = symmetric_beta(key, alpha, len(batch.images))
    return _blend(batch, share[:, None, None, None])


def cutmix(key: PRNGKeyArray, batch: Batch, *, alpha: float = 1) -> Batch:
    """CutMix: paste in a box of another image (Yun et al., 2019, arXiv:1905.04899).

    Args:
        key, batch: A random key and the batch, as the training step gives them.
        alpha: The box's share of the area is drawn from Beta(alpha, alpha).

    Returns:
        The batch with new images. Labels are mixed by the area that each box really covers.
    """
    area_key, place_key = jax.random.split(key)
    area = symmetric_beta(area_key, alpha, len(batch.images))
    return _blend(batch, _boxes(place_key, batch, jnp.sqrt(area)).astype(jnp.float32))


def symmetric_beta(key: PRNGKeyArray, alpha: float, count: int) -> Float[Array, " count"]:
    """Exact draws from Beta(alpha, alpha), without JAX's rejection loop, which makes a GPU wait.

    If T has Student's t distribution with 2 alpha degrees of freedom, (1 + T / sqrt(2 alpha + T^2))
    / 2 has this one. T comes from two uniform draws by Bailey's polar method (1994).
    """
    # Fingerprints are traced under `plain()`. Stored runs need this draw in theirs to resume.
    if mode.is_plain():
        return jax.random.beta(key, alpha, alpha, (count,))
    radius, turn = jax.random.uniform(key, (2, count))
    weight, cosine = radius ** (1 / jnp.asarray(alpha, jnp.float32)), jnp.cos(2 * jnp.pi * turn)
    square = (1 - weight) * cosine**2
    return (1 + jnp.sign(cosine) * jnp.sqrt(square / (weight + square))) / 2


def _blend(batch: Batch, share: Float[Array, "n h w 1"]) -> Batch:
    def mix(values: Array, share: Array) -> Array:
        # Batches are shuffled, so the neighbour is a random partner.
        return (1 - share) * values + share * jnp.roll(values, 1, axis=0)

    return batch.replace(
        images=mix(batch.images, share), labels=mix(batch.labels, share.mean((1, 2)))
    )


def _boxes(key: PRNGKeyArray, batch: Batch, size: Float[Array, " n"]) -> Bool[Array, "n h w 1"]:
    """Centred anywhere in the image, so a box may hang over the edge."""
    return _mask(batch, jax.random.uniform(key, (2, len(size), 1)), (size, size))


def _mask(batch: Batch, centres: Float[Array, "2 n 1"], sizes: Iterable[Array]) -> Array:
    """Centres and sizes are fractions of the height, and then of the width."""
    rows, columns = (
        jnp.abs((jnp.arange(side)[None] + 0.5) / side - centre) < size[:, None] / 2
        for side, centre, size in zip(batch.images.shape[1:3], centres, sizes, strict=True)
    )
    return rows[:, :, None, None] & columns[:, None, :, None]
