"""From an experiment to all that `fit` needs. Whatever is wrong with a model shows here."""

from dataclasses import replace
from typing import NamedTuple

from imgcls_jax.data.dataset import Dataset
from imgcls_jax.data.splitting import Splits
from imgcls_jax.experiment import Experiment
from imgcls_jax.reports.model_summary import model_summary
from imgcls_jax.run_folder.run import noting_runs
from imgcls_jax.training.epoch_runner import EpochRunner
from imgcls_jax.training.linear_probe import LinearProbe, ProbeValidator, is_linear_probe
from imgcls_jax.training.state import TrainState
from imgcls_jax.training.trainer import make_trainer
from imgcls_jax.training.validation import Validator


class Setup(NamedTuple):
    splits: Splits
    summary: str  # the model's layers, as a table
    state: TrainState
    runner: EpochRunner
    validator: Validator
    features: Dataset | None = None  # of the validation images, if a linear probe has computed them


def set_up_afresh(experiment: Experiment) -> Setup:
    """If the script turns out to use another run, split again, with that one's images in mind."""
    splits = experiment.load_splits()
    with noting_runs() as used:
        setup = set_up(experiment, splits)
    setup.runner.trainer.check_batch_norm()
    setup.validator.check_logits(setup.state)
    if used <= experiment.earlier_runs():
        return setup
    del setup  # and its images on the device
    aware = replace(experiment, learns_from=(*experiment.learns_from, *map(str, used)))
    return set_up(experiment, aware.load_splits())


def set_up(experiment: Experiment, splits: Splits, *, skip_initialise: bool = False) -> Setup:
    train = splits.train
    trainer = make_trainer(experiment, train, train.labels, len(train.class_names))
    summary = model_summary(trainer.model, train.image_shape, trainer.num_classes)
    if is_linear_probe(experiment, trainer.model):
        probe = LinearProbe(experiment, trainer.model, splits)
        runner = EpochRunner(probe.trainer, state := probe.trainer.initial_state())
        validator = ProbeValidator(probe, state, runner.room)
        return Setup(splits, summary, state, runner, validator, probe.splits.validation)
    state = trainer.initial_state(skip_initialise=skip_initialise)
    runner = EpochRunner(trainer, state)
    return Setup(splits, summary, state, runner, Validator(trainer, state, splits, runner.room))
