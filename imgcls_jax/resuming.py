"""Going on from a checkpoint, if the script still trains what it did."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from imgcls_jax import cluster
from imgcls_jax.errors import UserError
from imgcls_jax.store import checkpoints
from imgcls_jax.store.checkpoints import Progress
from imgcls_jax.training.fingerprint import fingerprint
from imgcls_jax.training.state import TrainState
from imgcls_jax.training.trainer import Trainer
from imgcls_jax.validation import Validator


def restore(
    folder: Path,
    progress: Progress,
    trainer: Trainer,
    like: TrainState,
    validator: Validator,
    say: Callable[[str], None],
) -> tuple[TrainState, Progress]:
    state = cluster.replicate(checkpoints.load_state(folder, progress.step, like))
    weights = checkpoints.load_weights(folder, progress.step)
    if not np.allclose(validator.probe(weights, progress.step), progress.probe, 1e-3, 1e-3):
        raise UserError("Cannot resume: the model's code now gives other logits. Put it back.")
    then, now = progress.code or {}, fingerprint(trainer, state)
    if then.get("libraries") != now["libraries"]:
        say("The run is from other versions, so an edit to its training step would go unnoticed.")
    elif len(progress.history) < trainer.experiment.epochs:  # else no step is left to take
        for part, digest in now.items():
            if then[part] != digest:
                raise UserError(f"Cannot resume: the code of the {part} has changed. Put it back.")
    say(f"Resuming after step {progress.step:,}, with {len(progress.history)} epochs done.")
    return state, replace(progress, code=now)
