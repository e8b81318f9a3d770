"""A sweep is a plain loop: three learning rates, three seeds each, then a comparison.

    python -m experiments.sweep

Expect 84.2% test accuracy for the best rate, in about 35 seconds on two Zen 3 CPU cores.

To go on after a stop, add --out runs/sweep/TIME. `imgcls compare` on that prints the table again.
"""

import sys
from dataclasses import replace
from datetime import datetime
from itertools import product
from pathlib import Path

import tyro

from imgcls_jax import Experiment, compare, comparison_text, models, run

experiment = Experiment(data="fashion_mnist_sample", model=models.MLP, epochs=5)
RATES, SEEDS = (1e-4, 1e-3, 1e-2), range(3)


def sweep(out: Path | None = None) -> None:
    out = out or Path("runs", "sweep", f"{datetime.now():%Y-%m-%d_%H-%M-%S}")
    for rate, seed in product(RATES, SEEDS):
        folder = out / f"rate{rate}_seed{seed}"
        try:
            run(replace(experiment, learning_rate=rate, seed=seed), folder, resume=folder.exists())
        except KeyboardInterrupt:
            sys.exit(f"Stopped. To go on, add --out {out}")
    print(comparison_text(compare(out, out=out)))


if __name__ == "__main__":
    tyro.cli(sweep, description=__doc__)
