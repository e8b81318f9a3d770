"""The most accuracy that fits in 32,768 parameters, the most that get all 50 points for size.

    python -m experiments.cifar10_tiny

Expect 88.66% test accuracy and a score of 94.33, in under 85 minutes on two Zen 3 CPU cores.
--epochs scales the whole recipe.

It trains on every training image. Add --validation 0.1 while you try changes.
"""

from functools import partial

import optax
from jaxtyping import PRNGKeyArray

from imgcls_jax import Experiment, augment, main, models, optimizers, schedules
from imgcls_jax.training import Batch


def shift_and_flip(key: PRNGKeyArray, batch: Batch) -> Batch:
    """Only colour images are mirrored. The grey sets are digits, and shoes that all face left."""
    if batch.images.shape[-1] == 1:
        return augment.padded_crop(key, batch, padding=1)
    flipped = augment.flip(key, batch, alternate=True)
    return augment.padded_crop(key, flipped, padding=2, fill="reflect")


muon = partial(optimizers.muon, momentum=0.8)
experiment = Experiment(
    data="cifar10",
    validation=0,
    model=models.TinyNet,
    finalize=models.fold_norms,
    pixel_range=(-1, 1),
    augment=shift_and_flip,
    optimizer=optimizers.grouped(
        {
            "head/*": optimizers.scaled(optax.adam, 0.2),
            "depthwise*/kernel": optimizers.scaled(muon, 2),
            "*/kernel": muon,
            "*": optimizers.scaled(optax.adam, 0.2),
        }
    ),
    schedule=partial(schedules.linear, warmup=0.03),
    learning_rate=0.03,
    batch_size=128,
    epochs=90,
)

if __name__ == "__main__":
    main(experiment)
