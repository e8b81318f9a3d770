"""A sweep is a plain loop: three learning rates, three seeds each, then a comparison.

    python -m experiments.sweep

Afterwards, `imgcls compare runs/sweep/TIME` prints the comparison again.
"""

from dataclasses import replace
from datetime import datetime
from itertools import product
from pathlib import Path

from imgcls_jax import Experiment, compare, comparison_text, models, run

experiment = Experiment(data="fashion_mnist_sample", model=models.MLP, epochs=5)

if __name__ == "__main__":
    out = Path("runs", "sweep", f"{datetime.now():%Y-%m-%d_%H-%M-%S}")
    for rate, seed in product((1e-4, 1e-3, 1e-2), range(3)):
        run(replace(experiment, learning_rate=rate, seed=seed), out / f"rate{rate}_seed{seed}")
    print(comparison_text(compare(out, out=out)))
