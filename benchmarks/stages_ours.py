"""This project's side of stages.py."""

import json
import os
import sys

from imgcls_jax.benchmark.worker import seconds_each


def start() -> None:
    from unittest.mock import patch

    from experiments.cifar10_vgg import experiment
    from imgcls_jax import run

    with patch(
        "imgcls_jax.training.display._progress_reporter",
        lambda *_: lambda step: step and os._exit(0),
    ):
        run(experiment)


def augment() -> None:
    import jax
    import numpy as np

    from experiments.fashion_augment import experiment
    from imgcls_jax.training import make_batch

    batches = np.split(np.load("fashion.npy"), 100)

    @jax.jit
    def augmented(number: int, images: jax.Array) -> jax.Array:
        assert experiment.augment
        batch = make_batch(images, np.zeros(len(images), int), 1)
        return experiment.augment(jax.random.key(number), batch).images

    def epoch() -> None:
        jax.block_until_ready([augmented(*pair) for pair in enumerate(batches)])

    epoch()
    print(json.dumps({"32 images": seconds_each(epoch, 1) / len(batches)}))


def read() -> None:
    import numpy as np

    from imgcls_jax.data.formats.records import example_class
    from imgcls_jax.data.loading import load_dataset

    def epoch() -> None:
        dataset = load_dataset("landmarks", size=256)
        for chosen in np.array_split(np.random.permutation(len(dataset)), len(dataset) // 32):
            dataset.images(chosen)

    example_class()  # imports are not timed on either side
    os.environ["IMGCLS_DATA"] = f"data{os.getpid()}"
    print(json.dumps({"first pass": seconds_each(epoch), "later pass": seconds_each(epoch)}))


if __name__ == "__main__":
    {"start": start, "augment": augment, "read": read}[sys.argv[1]]()
