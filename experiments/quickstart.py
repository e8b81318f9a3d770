"""A whole run on a sample of Fashion-MNIST that ships with the package. It needs no network.

    python -m experiments.quickstart

Expect 89.3% test accuracy, in about 30 seconds on two Zen 3 CPU cores.
"""

import optax

from imgcls_jax import Experiment, main, models

experiment = Experiment(
    data="fashion_mnist_sample",
    model=models.SimpleCNN,
    optimizer=optax.adam,
    schedule=optax.cosine_decay_schedule,
    learning_rate=2e-3,
    batch_size=64,
    epochs=10,
)

if __name__ == "__main__":
    main(experiment)
