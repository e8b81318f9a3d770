"""Two convolutions on Fashion-MNIST.

    python -m experiments.fashion_small_cnn

Expect 90.68% test accuracy, in about 9 minutes on two Zen 3 CPU cores.

The original tutorial uses pixels from 0 to 255 and a learning rate of 0.001. Here pixels run from 0
to 1, which needs a higher rate.
"""

from functools import partial

import optax

from imgcls_jax import Experiment, main, models

experiment = Experiment(
    data="fashion_mnist",
    model=models.SmallCNN,
    optimizer=partial(optax.sgd, momentum=0.9),
    learning_rate=0.01,
    batch_size=32,
    epochs=15,
)

if __name__ == "__main__":
    main(experiment)
