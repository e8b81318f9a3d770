"""RandAugment and TrivialAugment, which draw from the same fourteen operations.

Each image draws its own operation. A compiled step cannot branch for each image, so every operation
runs on every image, and all but the chosen one have an amount of 0, which changes nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from imgcls_jax.augment.operations import apply_operation
from imgcls_jax.data.batch import Batch
from imgcls_jax.errors import UserError

LEVELS = 30  # the highest magnitude


class Limits(NamedTuple):
    """The amounts at the highest magnitude."""

    shear: float
    shift: tuple[float, float]  # pixels across and down
    degrees: float
    enhance: float
    dropped_bits: int


def rand_augment(
    key: PRNGKeyArray, batch: Batch, *, operations: int = 2, magnitude: float = 9
) -> Batch:
    """RandAugment (Cubuk et al., 2020, arXiv:1909.13719), with torchvision's ranges.

    Args:
        key, batch: A random key and the batch, as the training step gives them.
        operations: How many random operations each image gets, one after another. The paper's N.
        magnitude: Their strength, from 0 to 30. The paper's M.

    Returns:
        The batch with new images.
    """
    if not 0 <= magnitude <= LEVELS:
        raise UserError(f"magnitude must be from 0 to {LEVELS}, not {magnitude}.")
    count, height, width, _ = batch.images.shape
    limits = Limits(0.3, (150 / 331 * width, 150 / 331 * height), 30, 0.9, 4)
    strengths = jnp.full(count, magnitude / LEVELS)
    for number in range(operations):
        batch = _one_operation(jax.random.fold_in(key, number), batch, strengths, limits)
    return batch


def trivial_augment(key: PRNGKeyArray, batch: Batch) -> Batch:
    """TrivialAugment Wide (Müller and Hutter, 2021, arXiv:2103.10158), which needs no tuning.

    Each image gets one random operation, at a random strength.

    Args:
        key, batch: A random key and the batch, as the training step gives them.

    Returns:
        The batch with new images.
    """
    key, strength_key = jax.random.split(key)
    strengths = jax.random.randint(strength_key, batch.weights.shape, 0, LEVELS + 1) / LEVELS
    return _one_operation(key, batch, strengths, Limits(0.99, (32, 32), 135, 0.99, 6))


def _one_operation(key: PRNGKeyArray, batch: Batch, strengths: Array, limits: Limits) -> Batch:
    choice_key, sign_key = jax.random.split(key)
    signed = strengths * jax.random.rademacher(sign_key, strengths.shape)
    amounts = {
        "shear_x": limits.shear * signed,
        "shear_y": limits.shear * signed,
        "translate_x": jnp.trunc(limits.shift[0] * signed),
        "translate_y": jnp.trunc(limits.shift[1] * signed),
        "rotate": limits.degrees * signed,
        **dict.fromkeys(("brightness", "colour", "contrast", "sharpness"), limits.enhance * signed),
        "posterize": jnp.round(limits.dropped_bits * strengths),
        "solarize": strengths,
        **dict.fromkeys(("autocontrast", "equalize"), jnp.ones_like(strengths)),
    }
    choices = jax.random.randint(choice_key, strengths.shape, 0, len(amounts) + 1)  # one: identity
    chosen = {name: (choices == i) * amount for i, (name, amount) in enumerate(amounts.items())}
    return batch.replace(images=jax.vmap(apply_operation)(batch.images, **chosen))
