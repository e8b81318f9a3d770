"""Going on from a checkpoint, if the script still trains what it did."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from imgcls_jax.data.splitting import Splits, split_as_before
from imgcls_jax.errors import UserError
from imgcls_jax.experiment import Experiment
from imgcls_jax.run_folder import checkpoints
from imgcls_jax.run_folder.checkpoints import Progress
from imgcls_jax.run_folder.config import differences, refuse_changes
from imgcls_jax.run_folder.reading import (
    CHECKPOINTS,
    CONFIG,
    load_as_stored,
    read_config,
    read_split,
)
from imgcls_jax.run_folder.writer import has_trained, say
from imgcls_jax.runtime import cluster
from imgcls_jax.training.fingerprint import PARTS, fingerprint
from imgcls_jax.training.state import TrainState
from imgcls_jax.training.trainer import Trainer
from imgcls_jax.training.validation import Validator


def check_settings(out: Path, experiment: Experiment, progress: Progress) -> None:
    """Refuse changed settings. A renamed function is left to `restore`, which compares its code."""
    if not (out / CONFIG).exists() or not has_trained(out):
        return
    changed = differences(read_config(out), experiment)
    refuse_changes(text for name, text in changed.items() if name not in PARTS or not progress.step)
    if not progress.step:
        say(out, "The run has lost its checkpoints, so it trains anew, and gets a new result.")


def stored_splits(out: Path, experiment: Experiment, progress: Progress) -> Splits:
    """The images that the run had, whichever rules split them then."""
    config, record = read_config(out), read_split(out, progress)
    dataset = load_as_stored(config, experiment.data, experiment.reading)
    is_all = not experiment.train_size and not experiment.reading.skip_bad
    names = tuple(config["class_names"])
    return split_as_before(dataset, record, names, experiment.left_out(), is_all=is_all)


def restore(
    out: Path,
    experiment: Experiment,
    progress: Progress,
    trainer: Trainer,
    like: TrainState,
    validator: Validator,
) -> tuple[TrainState, Progress]:
    renamed = differences(read_config(out), experiment)
    digests = partial(fingerprint, trainer, like, validator.metrics_digest)
    then, now = progress.code or {}, digests()
    edited = []
    if then.get("libraries") != now["libraries"]:
        refuse_changes(renamed.values())
        say(out, "The run is from other versions, so an edit to its step would go unnoticed.")
    else:
        alike = now if "method" in then else digests(as_in_format_2=True)
        is_same_step = then.get("step version") == now["step version"]
        known = [
            x for x, part in PARTS.items() if part in then and (x != "objective" or is_same_step)
        ]
        edited = [name for name in known if then[PARTS[name]] != alike[PARTS[name]]]
        # A new name is harmless only if it is known to compute the same.
        refuse_changes(text for x, text in renamed.items() if x in edited or x not in known)
    state = cluster.replicate(checkpoints.load_state(out / CHECKPOINTS, progress.step, like))
    weights = checkpoints.load_weights(out / CHECKPOINTS, progress.step)
    probe = np.array(validator.probe(weights, progress.step))
    if probe.shape != np.shape(progress.probe) or not np.allclose(
        probe, progress.probe, 1e-3, 1e-3
    ):
        raise UserError("Cannot resume: the model's code now gives other logits. Put it back.")
    if len(progress.history) < trainer.experiment.epochs:  # else no step is left to take
        refuse_changes(f"the code of the {PARTS[name]} has changed" for name in edited[:1])
    say(out, f"Resuming after step {progress.step:,}. Epochs done: {len(progress.history)}.")
    return state, replace(progress, code=now)
