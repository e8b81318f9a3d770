"""The VGG-like network on CIFAR-10.

    python -m experiments.cifar10_vgg

Expect 83.59% test accuracy, in about 22 minutes on two Zen 5 CPU cores.
"""

from functools import partial

import optax

from imgcls_jax import Experiment, main, models

experiment = Experiment(
    data="cifar10",
    model=partial(models.VGGLike, widths=(32, 64, 128, 256), hidden=1024, dropout=0.5),
    optimizer=optax.adam,
    learning_rate=1e-3,
    batch_size=32,
    epochs=20,
)

if __name__ == "__main__":
    main(experiment)
