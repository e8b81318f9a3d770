"""Fifteen sigmoid units on MNIST.

    python -m experiments.mnist_mlp

Expect 89.66% test accuracy, in about 10 seconds on two Zen 3 CPU cores.
"""

from functools import partial

import flax.linen as nn
import optax

from imgcls_jax import Experiment, main, models

experiment = Experiment(
    data="mnist",
    model=partial(models.MLP, hidden=(15,), activation=nn.sigmoid),
    optimizer=optax.sgd,
    learning_rate=0.03,
    batch_size=256,
    epochs=20,
)

if __name__ == "__main__":
    main(experiment)
