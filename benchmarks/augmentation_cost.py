"""What each strong augmentation adds to a ResNet-20 step on 128 CIFAR-10 images.

python benchmarks/augmentation_cost.py
"""

import statistics
import time
from functools import partial

import jax
import optax

from imgcls_jax import augment, models
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.runtime.process import prepare_process
from imgcls_jax.training import create_state, make_batch, make_train_step

AUGMENTATIONS = {
    "none": None,
    "rand_augment": augment.rand_augment,
    "trivial_augment": augment.trivial_augment,
    "random_erasing": augment.random_erasing,
    "colour_jitter": partial(augment.colour_jitter, hue=0.1),
}


def main(rounds: int = 25) -> None:
    prepare_process()
    data, model, optimizer = load_dataset("cifar10"), models.CifarResNet(10), optax.sgd(0.01, 0.9)
    batch = make_batch(data.images(slice(128)), data.labels[:128], 10)
    state = create_state(model, optimizer, data.image_shape)
    steps = {x: make_train_step(model, optimizer, augment=f) for x, f in AUGMENTATIONS.items()}
    seconds = {name: [] for name in steps}
    for _ in range(rounds):  # in turns, since the machine's speed drifts
        for name, step in steps.items():
            started = time.perf_counter()
            state, _ = jax.block_until_ready(step(state, batch))
            seconds[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(values[1:]) for name, values in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {1000 * median:.1f} ms a step, {median / medians['none'] - 1:+.1%}")


if __name__ == "__main__":
    main()
