"""CIFAR-10 past the VGG tutorial's accuracy, in a small fraction of its time.

    python -m experiments.cifar10_quick

Expect 85.4 ± 0.4% test accuracy, in about 160 seconds on two Zen 3 CPU cores.

It trains on every training image. Add --validation 0.1 while you try changes.
"""

from functools import partial

import optax

from imgcls_jax import Experiment, augment, losses, main, models, optimizers, schedules

experiment = Experiment(
    data="cifar10",
    validation=0,
    model=partial(models.WhitenedCNN, widths=(64, 128), stride=2),
    pixel_range=(-1, 1),  # centred pixels lose less to bfloat16 in the whitening layer
    initialise=models.whiten,
    frozen=("whiten/*",),
    augment=augment.compose(
        partial(augment.flip, alternate=True),
        partial(augment.padded_crop, padding=1, fill="reflect"),
    ),
    loss=partial(losses.cross_entropy, smoothing=0.2),
    optimizer=optimizers.grouped(
        {
            "Conv_*/kernel": optimizers.muon,
            "head/*": optimizers.scaled(optax.adam, 3),
            "*": optimizers.scaled(optax.adam, 0.3),
        }
    ),
    schedule=schedules.linear,
    learning_rate=0.1,
    batch_size=250,
    epochs=6,
    precision="int8_if_faster",
)

if __name__ == "__main__":
    main(experiment)
