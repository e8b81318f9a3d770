"""Fashion-MNIST within 32,768 parameters, the most that get all 50 points for size.

    python -m experiments.fashion_tiny

Expect 93.81% test accuracy, in 27 minutes on two Zen 3 CPU cores. --epochs scales the whole recipe.

It trains on every training image. Add --validation 0.1 while you try changes.
"""

from dataclasses import replace
from functools import partial

from experiments import cifar10_tiny
from imgcls_jax import augment, losses, main, models

experiment = replace(
    cifar10_tiny.experiment,
    data="fashion_mnist",
    model=partial(models.TinyNet, width=48, hidden=64, depths=(2, 3, 2)),
    augment=augment.compose(
        partial(augment.padded_crop, padding=1), partial(augment.cutout, size=0.35)
    ),
    loss=partial(losses.cross_entropy, smoothing=0.1),
    learning_rate=0.02,
    epochs=40,
)

if __name__ == "__main__":
    main(experiment)
