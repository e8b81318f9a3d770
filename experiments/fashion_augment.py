"""Does augmentation help when images are scarce? Train with and without it, on three seeds.

    python -m experiments.fashion_augment

Expect 81.1 ± 0.9% test accuracy without it and 82.0 ± 0.8% with it, in about 16 minutes on two Zen
3 CPU cores.

Both sides get the same images, starting weights and number of steps.
"""

from functools import partial

import optax

from imgcls_jax import Experiment, augment, main_comparison, models

experiment = Experiment(
    data="fashion_mnist",
    train_size=1000,
    validation=0.02,
    model=models.SmallCNN,
    augment=partial(augment.affine, rotation=30, shift=0.1, shear=0.2, zoom=0.1, flip=True),
    optimizer=partial(optax.sgd, momentum=0.9),
    schedule=optax.cosine_decay_schedule,  # down to 0, so that both sides settle
    learning_rate=0.02,
    batch_size=32,
    epochs=200,
    keep_best="accuracy",
)

if __name__ == "__main__":
    main_comparison(experiment, {"plain": {"augment": None}, "augmented": {}}, seeds=3)
