"""ResNet-20 on CIFAR-10, with the settings of He et al., 2016 (arXiv:1512.03385).

    python -m experiments.cifar10_resnet

Expect 91.41% test accuracy, in about five and a half hours on two Zen 3 CPU cores. The paper
reports 91.25%. --epochs scales the whole schedule.

It trains on every training image. Add --validation 0.1 while you try changes.
"""

from functools import partial

import optax

from imgcls_jax import Experiment, augment, main, models, schedules


def sgd(schedule: optax.Schedule) -> optax.GradientTransformation:
    return optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(schedule, momentum=0.9))


experiment = Experiment(
    data="cifar10",
    validation=0,
    model=partial(models.CifarResNet, depth=20),
    pixel_range=(-2, 2),  # about a mean of 0 and a standard deviation of 1
    augment=augment.compose(partial(augment.padded_crop, padding=4), augment.flip),
    optimizer=sgd,
    schedule=schedules.step_decay,
    learning_rate=0.1,
    batch_size=128,
    epochs=164,  # the paper's 64,000 steps
)

if __name__ == "__main__":
    main(experiment)
