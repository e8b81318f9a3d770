"""The training loop: train an epoch, validate, keep the best, and save a checkpoint."""

import math
import time
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp

from imgcls_jax.errors import Interrupted
from imgcls_jax.experiment import Experiment
from imgcls_jax.run_folder import writer
from imgcls_jax.run_folder.checkpoints import Progress, Row
from imgcls_jax.runtime import cluster, signals
from imgcls_jax.training import display, saving
from imgcls_jax.training.epoch_runner import EpochRunner
from imgcls_jax.training.fingerprint import fingerprint
from imgcls_jax.training.state import TrainState
from imgcls_jax.training.trainer import Trainer
from imgcls_jax.training.validation import Validator


def fit(
    runner: EpochRunner, validator: Validator, state: TrainState, progress: Progress, out: Path
) -> None:
    """Train to the last epoch, or until it stops early.

    Args:
        runner: Calls the training step, which is in step.py, on each batch of an epoch.
        validator: Scores weights on the validation images.
        state: The parameters and the optimizer's state, new or from a checkpoint.
        progress: How far `state` has come: its step, and a row of metrics for each epoch.
        out: The run's folder.

    Raises:
        Interrupted: After Ctrl-C or SIGTERM, once a checkpoint has been saved.
    """
    trainer, experiment = runner.trainer, runner.trainer.experiment
    if not _is_finished(experiment, progress):
        cluster.on_main_process(lambda: writer.delete_old_result(out))
    with (
        signals.deferred() as signal_received,
        saving.saver(out, progress.history) as saver,
        display.progress_bar(trainer) as show_progress,
    ):

        def should_pause(step: int) -> bool:
            """Called between steps. A long epoch pauses for a checkpoint, and so does Ctrl-C."""
            show_progress(step)
            saver.poll()
            is_due = time.perf_counter() - started >= 60 * experiment.checkpoint_minutes
            return is_due or bool(signal_received())

        while not _is_finished(experiment, progress):
            # 1. Train, to the end of the epoch or to a pause.
            started = time.perf_counter()
            state, sums = runner.run_epoch(state, progress.sums, should_pause)
            step = int(state.step)
            ends_epoch = step % trainer.steps_per_epoch == 0

            # 2. Validate the weights that would be scored, such as the EMA, after Precise BN.
            weights = validator.weights(state, precise_bn=ends_epoch)
            validation = validator.measure(weights, step) if ends_epoch else {}
            seconds = progress.seconds + time.perf_counter() - started
            progress = replace(progress, step=step, sums=sums, seconds=seconds)

            # 3. Add the epoch to the history, and see whether it is the best so far.
            if ends_epoch:
                row = _epoch_row(trainer, progress, runner.means(sums), validation)
                is_best = _is_better(row, progress.best, experiment, validator.lower_is_better)
                best = row if is_best else progress.best
                history = [*progress.history, row]
                progress = replace(progress, history=history, best=best, sums=None, seconds=0)

            # 4. Save a checkpoint in the background. It has a hash of the code and a few logits,
            # so that --resume can detect an edit.
            code = progress.code or fingerprint(trainer, state, validator.metrics_digest)
            progress = replace(progress, probe=validator.probe(weights, step), code=code)
            saver.save(saving.Checkpoint(weights, state, progress), urgent=not ends_epoch)

            # 5. Report, and stop if any process was told to.
            if ends_epoch:
                if experiment.on_epoch:
                    saver.wait()  # the callback may open the run
                    if cluster.is_main_process():
                        experiment.on_epoch(out, dict(row))
                writer.say(out, display.epoch_line(experiment, row, is_best))
            if cluster.gather(signal_received()).any():
                break

    if signal := int(cluster.gather(signal_received()).max()):  # it may come during the last save
        raise Interrupted(out, signal)
    if progress.best and len(progress.history) < experiment.epochs:
        writer.say(out, f"Stopping early: nothing has beaten epoch {progress.best['epoch']}.")


def _is_finished(experiment: Experiment, progress: Progress) -> bool:
    done = len(progress.history)
    since_best = done - progress.best["epoch"] if progress.best else 0
    return done >= experiment.epochs or since_best >= (experiment.patience or math.inf)


def _is_better(row: Row, best: Row | None, experiment: Experiment, lower_is_better: bool) -> bool:
    column = f"validation_{experiment.keep_best}"
    if not best or column not in row:  # with no validation images, the last epoch is scored
        return True
    sign = -1 if lower_is_better else 1
    return math.isnan(best[column]) or sign * row[column] > sign * best[column]


def _epoch_row(trainer: Trainer, progress: Progress, train: Row, validation: Row) -> Row:
    """A row of metrics.csv."""
    names = dict.fromkeys(["loss", "accuracy", *trainer.experiment.metrics, *train])
    return {
        "epoch": len(progress.history) + 1,
        "step": progress.step,
        **{f"train_{name}": train[name] for name in names if name != "gradient_norm"},
        **{f"validation_{name}": value for name, value in validation.items()},
        "learning_rate": float(trainer.schedule(jnp.int32(progress.step - 1))),  # type: ignore[arg-type]
        "gradient_norm": train["gradient_norm"],
        "seconds": progress.seconds,
    }
