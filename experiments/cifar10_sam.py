"""Sharpness-aware minimization on CIFAR-10, as in Foret et al., 2021 (arXiv:2010.01412).

    python -m experiments.cifar10_sam

The paper reports 97.3% test accuracy, and 96.5% without SAM. This script has not been run at that
size, which needs a GPU. With --depth 10 --widen 1 --epochs 3, expect 61.6% in about ten minutes on
one Zen 3 CPU core. At that size, plain SGD does better.

A step of SAM takes two gradients, so the fair baseline is --rho 0 with twice the epochs.

It trains on every training image. Add --validation 0.1 while you try changes.
"""

from dataclasses import dataclass
from functools import partial

import flax.linen as nn
import optax

from imgcls_jax import Experiment, augment, main, models, schedules


@dataclass(frozen=True, kw_only=True)
class SAM(Experiment):
    rho: float = 0.05
    """How far the weights move uphill before the gradient is taken. 0 is plain SGD."""
    depth: int = 28
    """Of the Wide ResNet."""
    widen: int = 10
    """The Wide ResNet's factor k."""

    def model(self, num_classes: int) -> nn.Module:
        return models.WideResNet(num_classes, depth=self.depth, widen=self.widen)

    def optimizer(self, schedule: optax.Schedule) -> optax.GradientTransformation:
        momentum = optax.sgd(schedule, momentum=0.9, nesterov=True)
        sgd = optax.chain(optax.add_decayed_weights(5e-4), momentum)
        ascent = optax.chain(optax.contrib.normalize(), optax.sgd(self.rho))
        return optax.contrib.sam(sgd, ascent, opaque_mode=True) if self.rho else sgd


experiment = SAM(
    data="cifar10",
    validation=0,
    pixel_range=(-2, 2),  # about a mean of 0 and a standard deviation of 1
    augment=augment.compose(partial(augment.padded_crop, padding=4), augment.flip),
    schedule=schedules.cosine,
    learning_rate=0.1,
    batch_size=256,
    epochs=200,
)

if __name__ == "__main__":
    main(experiment)
