"""What class weights and balanced sampling gain on a long-tailed subset of CIFAR-10.

python benchmarks/imbalance.py SCRATCH
"""

import statistics
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from experiments.cifar10_quick import experiment
from imgcls_jax import run, samplers

LARGEST, SMALLEST = 2500, 50  # training images in a class
VARIANTS = {
    "plain": {},
    "class_weights": {"loss": partial(experiment.loss, class_weights="balanced")},
    "sampler": {"sampler": samplers.balanced},
}


def write_long_tailed(path: Path) -> None:
    """The test set stays whole, and so balanced."""
    splits = experiment.load_splits()
    train, test = splits.train, splits.test
    sizes = np.geomspace(LARGEST, SMALLEST, 10).round().astype(int)
    rows = np.hstack([np.flatnonzero(train.labels == c)[:size] for c, size in enumerate(sizes)])
    arrays = {"x_train": train.images(rows), "y_train": train.labels[rows]}
    np.savez(path, **arrays, x_test=test.images(), y_test=test.labels)


def main(scratch: Path) -> None:
    scratch.mkdir(parents=True)
    write_long_tailed(data := scratch / "long_tailed.npz")
    base = replace(experiment, data=str(data), epochs=8, batch_size=100, learning_rate=0.05)
    for name, changes in VARIANTS.items():
        results = [
            run(replace(base, seed=seed, **changes), scratch / f"{name}_{seed}").result
            for seed in range(3)
        ]
        columns = {
            x: [result[x] for result in results]
            for x in ("test_balanced_accuracy", "test_macro_f1", "test_auc")
        }
        columns["recall of the rarest"] = [x["by_class"][-1]["accuracy"] for x in results]
        for column, values in columns.items():
            print(
                f"{name}, {column}: {statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
