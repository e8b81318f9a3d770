"""Knowledge distillation into a ResNet-8, after Hinton et al., 2015 (arXiv:1503.02531).

    python -m experiments.cifar10_quick --out runs/teacher
    python -m experiments.cifar10_distill --teacher runs/teacher

Expect 70.8 ± 0.2% test accuracy with --epochs 6 and a run of cifar10_quick as the teacher, in under
15 minutes on two Zen 3 CPU cores. In a run so short, the student does better alone. --alpha 0
trains it alone, and needs no teacher. The whole schedule has not been run.

It trains on every training image. While you try changes, add --validation 0.1 to both runs, since
a student is validated only on images that its teacher did not train on.
"""

from dataclasses import dataclass
from functools import partial

import flax.linen as nn
import jax
import optax

from experiments.cifar10_resnet import experiment as resnet
from imgcls_jax import Experiment, UserError, main, models, open_run
from imgcls_jax.training import Batch, Context, Forward


@dataclass(frozen=True, kw_only=True)
class Distillation(Experiment):
    teacher: str | None = None
    """The folder of a run with the same classes and image size."""
    temperature: float = 4
    """Higher values soften the teacher's predictions."""
    alpha: float = 0.9
    """The teacher's share of the loss. The labels have the rest."""

    def objective(self, forward: Forward, batch: Batch, context: Context) -> tuple:
        logits, _ = forward(batch.images)
        losses = {"labels": (1 - self.alpha) * optax.softmax_cross_entropy(logits, batch.labels)}
        if self.alpha:
            if not self.teacher:
                raise UserError("Name a run with --teacher, or train alone with --alpha 0.")
            teacher_logits = open_run(self.teacher).classify(batch.images)
            targets = jax.nn.softmax(teacher_logits / self.temperature)
            divergence = optax.kl_divergence(nn.log_softmax(logits / self.temperature), targets)
            # Soft targets' gradients shrink with the square of the temperature.
            losses["teacher"] = self.alpha * self.temperature**2 * divergence
        return losses, logits, context.extra


experiment = Distillation(
    data="cifar10",
    validation=0,
    model=partial(models.CifarResNet, depth=8),
    pixel_range=resnet.pixel_range,
    augment=resnet.augment,
    optimizer=resnet.optimizer,
    schedule=resnet.schedule,
    learning_rate=0.1,
    batch_size=128,
    epochs=164,
)

if __name__ == "__main__":
    main(experiment)
