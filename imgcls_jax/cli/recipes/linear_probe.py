"""A new last layer on a frozen pretrained network, as `imgcls train` wrote it.

    python script.py

The network's features are computed only once. With augmentation, or with more to train than the
head, it runs in every step, which is much slower.
"""

from functools import partial

import optax

from imgcls_jax import Experiment, main, models, samplers, schedules

experiment = Experiment(
    data="photos",
    model=partial(models.pretrained, "timm/NAME"),
    frozen=("backbone/*",),
    sampler=partial(samplers.repeated, at_least=25_600),  # so that a small set gets enough steps
    optimizer=optax.adam,
    schedule=schedules.linear,
    learning_rate=0.015,  # higher makes it surer of itself, but no more accurate
    batch_size=128,
    epochs=10,
)

if __name__ == "__main__":
    main(experiment)
