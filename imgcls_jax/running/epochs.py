"""What happens between the steps: validation, checkpoints and stopping."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from imgcls_jax import cluster, terminal
from imgcls_jax.errors import Interrupted
from imgcls_jax.experiment import Experiment
from imgcls_jax.reports import tables
from imgcls_jax.running import saving, signals
from imgcls_jax.running.fingerprint import fingerprint
from imgcls_jax.running.validation import Validator
from imgcls_jax.store import folder
from imgcls_jax.store.checkpoints import Progress, Row
from imgcls_jax.training.loop import Loop
from imgcls_jax.training.state import TrainState
from imgcls_jax.training.trainer import Trainer


def train_and_save(
    loop: Loop, state: TrainState, progress: Progress, validator: Validator, out: Path
) -> None:
    """Train from `state`, which has got as far as `progress`, to the last epoch."""
    trainer, experiment = loop.trainer, loop.trainer.experiment
    with (
        signals.deferred() as signal_received,
        saving.saver(out, progress.history) as saver,
        terminal.progress(experiment.epochs * trainer.steps_per_epoch) as bar,
    ):
        show_progress = _progress_reporter(trainer, bar)

        def should_pause(step: int) -> bool:
            show_progress(step)
            saver.poll()
            is_due = time.perf_counter() - started >= 60 * experiment.checkpoint_minutes
            return is_due or bool(signal_received())

        # Each turn trains to the end of an epoch, or to a pause within one, and then saves.
        first_step = progress.step
        while not _is_over(experiment, progress, out):
            if progress.step == first_step:
                cluster.by_leader(lambda: folder.withdraw_result(out))
            started = time.perf_counter()
            state, sums = loop.run_epoch(state, progress.sums, should_pause)

            step = int(state.step)
            ends_epoch = step % trainer.steps_per_epoch == 0
            weights = validator.weights(state, calibrated=ends_epoch)
            measured = validator.measure(weights, step) if ends_epoch else {}
            progress = replace(
                progress,
                step=step,
                sums=sums,
                seconds=progress.seconds + time.perf_counter() - started,
                probe=validator.probe(weights, step),
                code=progress.code or fingerprint(trainer, state),
            )
            if ends_epoch:
                row = _epoch_row(trainer, progress, loop.means(sums), measured)
                progress = _with_epoch(progress, row, experiment.keep_best)

            saver.save(saving.Checkpoint(weights, state, progress), urgent=not ends_epoch)
            if ends_epoch:
                _announce_epoch(experiment, progress, saver, out)
            if cluster.gather(signal_received()).any():
                break
    if signal := int(cluster.gather(signal_received()).max()):  # also one during the last save
        raise Interrupted(out, signal)


def _is_over(experiment: Experiment, progress: Progress, out: Path) -> bool:
    done, best = len(progress.history), progress.best
    if done >= experiment.epochs:
        return True
    if best and experiment.patience and done - best["epoch"] >= experiment.patience:
        folder.say(out, f"Stopping early: nothing has beaten epoch {best['epoch']}.")
        return True
    return False


def _epoch_row(trainer: Trainer, progress: Progress, train: Row, validation: Row) -> Row:
    names = ("loss", "accuracy", *trainer.experiment.metrics)
    return {
        "epoch": len(progress.history) + 1,
        "step": progress.step,
        **{f"train_{name}": train[name] for name in names},
        **{f"validation_{name}": validation[name] for name in names if validation},
        "learning_rate": float(np.asarray(trainer.schedule(jnp.int32(progress.step - 1)))),
        "gradient_norm": train["gradient_norm"],
        "seconds": progress.seconds,
    }


def _with_epoch(progress: Progress, row: Row, criterion: str) -> Progress:
    best, column = progress.best, f"validation_{criterion}"
    sign = -1 if criterion == "loss" else 1
    # With no validation images, the last epoch is the one to score.
    if not best or column not in row or sign * row[column] > sign * best[column]:
        best = row
    return replace(progress, history=[*progress.history, row], best=best, sums=None, seconds=0)


def _announce_epoch(
    experiment: Experiment, progress: Progress, saver: saving.Saver, out: Path
) -> None:
    row = progress.history[-1]
    if experiment.on_epoch:
        saver.wait()  # it may open the run
        if cluster.is_leader():
            experiment.on_epoch(out, dict(row))
    folder.say(out, tables.epoch_line(row, experiment.epochs, is_best=progress.best is row))


def _progress_reporter(trainer: Trainer, bar: Callable[[int, str], None]) -> Callable[[int], None]:
    epochs = trainer.experiment.epochs
    marks: list[tuple[int, float]] = []

    def report(step: int) -> None:
        now = time.perf_counter()
        if len(marks) < 2:  # the clock starts at the second report, once compilation is over
            marks.append((step, now))
        elif step > marks[1][0] and cluster.is_leader():
            steps_a_second = (step - marks[1][0]) / (now - marks[1][1])
            left = round((epochs * trainer.steps_per_epoch - step) / steps_a_second)
            epoch = min(step // trainer.steps_per_epoch + 1, epochs)
            speed = f"{steps_a_second * trainer.batch_size:,.0f} images/s"
            bar(step, f"epoch {epoch}/{epochs}, {speed}, {timedelta(seconds=left)} left")

    return report
