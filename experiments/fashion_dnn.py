"""Four dense layers on Fashion-MNIST.

    python -m experiments.fashion_dnn

Expect 88.62% test accuracy, in about 2 minutes on two Zen 3 CPU cores.
"""

from functools import partial

import optax

from imgcls_jax import Experiment, main, models
from imgcls_jax.models.initializers import PYTORCH

experiment = Experiment(
    data="fashion_mnist",
    model=partial(models.MLP, hidden=(512, 256, 128, 64), kernel_init=PYTORCH),
    pixel_range=(-1, 1),
    optimizer=optax.adam,
    learning_rate=1e-3,
    batch_size=64,
    epochs=50,
    keep_best="accuracy",  # validation loss turns upward long before accuracy stops rising
)

if __name__ == "__main__":
    main(experiment)
