"""Augmentations: pure `(key, batch) -> batch` functions that run inside the compiled step.

Each makes a fresh draw for every image. Set options with `functools.partial`:

    augment.compose(augment.flip, partial(augment.padded_crop, padding=4), augment.mixup)
"""

from functools import partial

import jax
from jaxtyping import PRNGKeyArray

from imgcls_jax.augment.colour import colour_jitter, greyscale
from imgcls_jax.augment.geometry import affine, flip, padded_crop, random_resized_crop
from imgcls_jax.augment.mixing import cutmix, cutout, mixup, random_erasing
from imgcls_jax.augment.policies import rand_augment, trivial_augment
from imgcls_jax.data.batch import Augmentation, Batch

__all__ = [
    "affine",
    "colour_jitter",
    "compose",
    "cutmix",
    "cutout",
    "flip",
    "greyscale",
    "mixup",
    "padded_crop",
    "rand_augment",
    "random_erasing",
    "random_resized_crop",
    "trivial_augment",
]


def compose(*augmentations: Augmentation) -> Augmentation:
    """Chain augmentations.

    Args:
        augmentations: Applied in this order, each with a random key of its own.

    Returns:
        One augmentation, for `Experiment(augment=...)`.

    Example:
        augment.compose(augment.flip, partial(augment.padded_crop, padding=4))
    """
    return partial(_in_turn, augmentations)


def _in_turn(augmentations: tuple[Augmentation, ...], key: PRNGKeyArray, batch: Batch) -> Batch:
    """Runs store this name in their settings, and the report looks for it."""
    for place, augmentation in enumerate(augmentations):
        batch = augmentation(jax.random.fold_in(key, place), batch)
    return batch
