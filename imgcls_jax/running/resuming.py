"""Going on from a checkpoint, if the script still trains what it did."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from imgcls_jax import cluster
from imgcls_jax.errors import UserError
from imgcls_jax.running.fingerprint import fingerprint
from imgcls_jax.running.validation import Validator
from imgcls_jax.store import checkpoints
from imgcls_jax.store.checkpoints import Progress
from imgcls_jax.store.folder import say
from imgcls_jax.store.run import CHECKPOINTS
from imgcls_jax.training.state import TrainState
from imgcls_jax.training.trainer import Trainer


def restore(
    out: Path,
    progress: Progress,
    trainer: Trainer,
    like: TrainState,
    validator: Validator,
) -> tuple[TrainState, Progress]:
    state = cluster.replicate(checkpoints.load_state(out / CHECKPOINTS, progress.step, like))
    weights = checkpoints.load_weights(out / CHECKPOINTS, progress.step)
    if not np.allclose(validator.probe(weights, progress.step), progress.probe, 1e-3, 1e-3):
        raise UserError("Cannot resume: the model's code now gives other logits. Put it back.")
    then, now = progress.code or {}, fingerprint(trainer, state)
    if then.get("libraries") != now["libraries"]:
        say(out, "The run is from other versions, so an edit to its step would go unnoticed.")
    elif len(progress.history) < trainer.experiment.epochs:  # else no step is left to take
        for part, digest in now.items():
            if then[part] != digest:
                raise UserError(f"Cannot resume: the code of the {part} has changed. Put it back.")
    say(out, f"Resuming after step {progress.step:,}. Epochs done: {len(progress.history)}.")
    return state, replace(progress, code=now)
