"""Three convolutions on Fashion-MNIST.

    python -m experiments.fashion_cnn

Expect 91.47% test accuracy with --epochs 15, in about 5 minutes on two Zen 3 CPU cores. The default
of 50 epochs is the tutorial's.
"""

import optax

from imgcls_jax import Experiment, main, models

experiment = Experiment(
    data="fashion_mnist",
    model=models.FashionCNN,
    pixel_range=(-1, 1),
    optimizer=optax.adam,
    learning_rate=1e-3,
    batch_size=64,
    epochs=50,
    keep_best="accuracy",  # validation loss turns upward long before accuracy stops rising
)

if __name__ == "__main__":
    main(experiment)
