"""A small vision transformer on CIFAR-10, with RandAugment and mixup.

    python -m experiments.cifar10_vit

Expect 84.49% test accuracy, in about 49 minutes on two Zen 3 CPU cores.

It trains on every training image. Add --validation 0.1 while you try changes.
"""

from functools import partial

import optax

from imgcls_jax import Experiment, augment, losses, main, models, schedules

experiment = Experiment(
    data="cifar10",
    validation=0,
    model=partial(models.ViT, patch=4, width=128, depth=4, heads=4, mlp_ratio=2, class_token=False),
    pixel_range=(-2, 2),  # about a mean of 0 and a standard deviation of 1
    augment=augment.compose(
        partial(augment.padded_crop, padding=2, fill="reflect"),
        augment.flip,
        partial(augment.rand_augment, operations=1, magnitude=9),
        augment.mixup,
    ),
    loss=partial(losses.cross_entropy, smoothing=0.1),
    optimizer=partial(optax.contrib.muon, consistent_rms=0.2, weight_decay=0.1),
    schedule=partial(schedules.linear, warmup=0.05),
    learning_rate=5e-3,
    batch_size=256,
    epochs=22,
)

if __name__ == "__main__":
    main(experiment)
