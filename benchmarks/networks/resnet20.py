"""ResNet-20 without augmentation or weight decay, to race against PyTorch."""

from functools import partial

import optax

from imgcls_jax import Experiment, models

experiment = Experiment(
    data="cifar10",
    model=models.CifarResNet,
    optimizer=partial(optax.sgd, momentum=0.9),
    learning_rate=0.05,
    batch_size=128,
)
