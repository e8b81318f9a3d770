"""CIFAR-10 to 94% with test-time augmentation, after Keller Jordan's airbench94_muon.

    python -m experiments.cifar10_fast

Expect 93.21% test accuracy, and 94.02% with test-time augmentation, in about 27 minutes on two Zen
3 CPU cores.

It trains on every training image. Add --validation 0.1 while you try changes.
"""

from functools import partial

import optax

from imgcls_jax import Experiment, augment, losses, main, models, optimizers, schedules


def nesterov(schedule: optax.Schedule, *, factor: float) -> optax.GradientTransformation:
    """At `factor` times the rate, with a decay of the weights that does not grow with `factor`."""
    sgd = optax.sgd(lambda step: factor * schedule(step), momentum=0.85, nesterov=True)
    return optax.chain(optax.add_decayed_weights(1 / 120 / factor), sgd)


experiment = Experiment(
    data="cifar10",
    validation=0,
    model=partial(models.WhitenedCNN, widths=(64, 256, 256)),
    pixel_range=(-1, 1),  # centred pixels lose less to bfloat16 in the whitening layer
    initialise=models.whiten,
    frozen=("whiten/*",),
    augment=augment.compose(
        partial(augment.flip, alternate=True),
        partial(augment.padded_crop, padding=2, fill="reflect"),
    ),
    loss=partial(losses.cross_entropy, smoothing=0.2),
    optimizer=optimizers.grouped(
        {
            "Conv_*/kernel": optimizers.muon,
            "head/*": partial(nesterov, factor=2800),
            "*": partial(nesterov, factor=220),
        }
    ),
    schedule=schedules.linear,
    learning_rate=0.12,
    batch_size=500,
    epochs=9,
    tta="flip_and_shift",
)

if __name__ == "__main__":
    main(experiment)
