"""What each part of cifar10_tiny adds: short runs that each lack one, ranked on validation images.

python benchmarks/tiny_ingredients.py
"""

from dataclasses import replace
from functools import partial

import optax

from experiments.cifar10_tiny import experiment
from imgcls_jax import main_comparison, models, optimizers

VARIANTS = {
    "recipe": {},
    "no_sharing": {"model": partial(models.TinyNet, depths=(1, 1))},
    "adamw": {"optimizer": partial(optimizers.adamw, weight_decay=0.05), "learning_rate": 0.01},
    "no_smoothing": {"loss": optax.softmax_cross_entropy},
}

if __name__ == "__main__":
    main_comparison(replace(experiment, validation=0.1, epochs=3), VARIANTS, seeds=1)
