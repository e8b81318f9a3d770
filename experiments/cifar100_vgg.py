"""The VGG-like network on CIFAR-100.

    python -m experiments.cifar100_vgg

Expect 51.39% test accuracy with --epochs 3, in about 7 minutes on two Zen 3 CPU cores. The default
of 20 epochs has not been measured.
"""

from functools import partial

import optax

from imgcls_jax import Experiment, main, models

experiment = Experiment(
    data="cifar100",
    model=partial(models.VGGLike, widths=(32, 64, 128, 256), hidden=1024, dropout=0.5),
    optimizer=optax.adam,
    learning_rate=1e-3,
    batch_size=32,
    epochs=20,
)

if __name__ == "__main__":
    main(experiment)
