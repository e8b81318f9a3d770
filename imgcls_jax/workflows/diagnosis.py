"""Why a run's loss or outputs stopped being finite."""

import math

from imgcls_jax.data.batch import make_batch
from imgcls_jax.runtime import cluster
from imgcls_jax.training.trainer import Trainer


def why_not_finite(trainer: Trainer, failed_step: int, has_checkpoint: bool) -> str:
    """If the last steps also fail from the initial weights, the rate is not to blame."""
    step = trainer.make_step()
    for done in range(max(0, failed_step - 2), failed_step):
        epoch, position = divmod(done, trainer.steps_per_epoch)
        indices, state = trainer.order(epoch)[position], cluster.local_copy(trainer.initial_state())
        batch = make_batch(trainer.read(indices), trainer.labels[indices], trainer.num_classes)
        batch = batch.replace(indices=indices, epoch=state.step + epoch)
        _, sums = step(state.replace(step=state.step + done), batch)
        for name, what in (("loss", "loss"), ("gradient_norm", "gradient")):
            if not math.isfinite(sums[name]):
                return (
                    f"The {what} of step {done + 1} is not finite even before any update, so the "
                    "learning rate is not the cause. Look for a division by 0, or a logarithm or "
                    "root of 0, in the model, the loss and the augmentation."
                )
    return "Try a lower --learning-rate" + (", and a new --out." if has_checkpoint else ".")
