"""CIFAR-100 within 32,768 parameters, the most that get all 50 points for size.

    python -m experiments.cifar100_tiny

Expect 61.22% test accuracy, in 49 minutes on two Zen 3 CPU cores. --epochs scales the whole recipe.

It trains on every training image. Add --validation 0.1 while you try changes.
"""

from dataclasses import replace
from functools import partial

from experiments import cifar10_tiny
from imgcls_jax import main, models

experiment = replace(
    cifar10_tiny.experiment,
    data="cifar100",
    # Twice this width is the most channels that a head for 100 classes can afford to read.
    model=partial(models.TinyNet, width=40, hidden=64, depths=(2, 3, 2)),
    learning_rate=0.02,
    epochs=80,
)

if __name__ == "__main__":
    main(experiment)
