"""What each part of cifar10_tiny adds: short runs that each lack one, ranked on validation images.

python benchmarks/tiny_ingredients.py
"""

from dataclasses import replace
from functools import partial

from experiments.cifar10_tiny import experiment
from imgcls_jax import losses, main_comparison, models, optimizers

VARIANTS = {
    "base": {},
    "no_sharing": {"model": partial(models.TinyNet, depths=(1, 1))},
    "adamw": {"optimizer": partial(optimizers.adamw, weight_decay=0.05), "learning_rate": 0.01},
    "no_smoothing": {"loss": experiment.loss},
}

if __name__ == "__main__":
    smoothed = partial(losses.cross_entropy, smoothing=0.1)
    base = replace(experiment, validation=0.1, epochs=3, learning_rate=0.05, loss=smoothed)
    main_comparison(base, VARIANTS, seeds=1)
