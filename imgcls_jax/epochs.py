"""What happens around each epoch: validation, the checkpoint, and telling the user."""

import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import flax.core
import flax.linen as nn
import jax
import numpy as np

from imgcls_jax import files, terminal
from imgcls_jax.data.splitting import Splits
from imgcls_jax.errors import UserError
from imgcls_jax.evaluation.metrics import Classify, Outcome, compute_logits, inference_batch_size
from imgcls_jax.experiment import Experiment
from imgcls_jax.reports import tables
from imgcls_jax.store import checkpoints
from imgcls_jax.store.checkpoints import Progress, Row
from imgcls_jax.store.graph import load_graph
from imgcls_jax.store.run import CHECKPOINTS, GRAPH
from imgcls_jax.training.calibration import make_calibration
from imgcls_jax.training.loop import Loop, Trainer
from imgcls_jax.training.state import TrainState


def train_and_save(
    loop: Loop,
    state: TrainState,
    splits: Splits,
    graph: bytes,
    out: Path,
    say: Callable[[str], None],
) -> None:
    """Train from the latest checkpoint in `out`, or from `state`, to the last epoch."""
    trainer, experiment, validation = loop.trainer, loop.trainer.experiment, splits.validation
    forward, calibrate = load_graph(graph), make_calibration(trainer)
    history: list[Row] = []
    best = None
    if progress := checkpoints.read_progress(out / CHECKPOINTS):
        history, best, step = progress.history, progress.best, int(progress.history[-1]["step"])
        state = checkpoints.load_state(out / CHECKPOINTS, step, like=state)
        weights = checkpoints.load_weights(out / CHECKPOINTS, step)
        if not np.allclose(_probe(partial(forward, weights), splits), progress.probe, 1e-3, 1e-3):
            raise UserError("Cannot resume: the model's code now gives other logits. Put it back.")
        say(f"Resuming after epoch {len(history)}.")
    with files.atomic(out / GRAPH) as draft:
        draft.write_bytes(graph)

    total_steps = experiment.epochs * trainer.steps_per_epoch
    with (
        checkpoints.open_writer(out / CHECKPOINTS) as writer,
        terminal.progress(total_steps) as bar,
    ):
        show_progress = _progress_reporter(trainer, bar)
        for epoch in range(len(history) + 1, experiment.epochs + 1):
            if best and experiment.patience and epoch - best["epoch"] > experiment.patience:
                say(f"Stopping early: nothing has beaten epoch {best['epoch']}.")
                break
            started = time.perf_counter()
            state, means = loop.run_epoch(state, show_progress)
            _, weights = finalize(trainer, calibrate(state.variables_to_score))
            step = int(state.step)
            row: Row = {"epoch": epoch, "step": step}
            row |= {f"train_{name}": means[name] for name in ("loss", "accuracy")}
            row |= {f"train_{name}": means[name] for name in experiment.metrics}
            if len(validation):
                logits = compute_logits(partial(forward, weights), validation)
                row |= _validate(experiment, Outcome(validation, logits))
            row["learning_rate"] = float(np.asarray(trainer.schedule(step - 1)))
            row["gradient_norm"] = means["gradient_norm"]
            row["seconds"] = time.perf_counter() - started

            history = [*history, row]
            if best is None or _improves(row, best, experiment.keep_best):
                best = row
            probe = _probe(partial(forward, weights), splits)
            if not np.isfinite([row.get("validation_loss", 0), *np.ravel(probe)]).all():
                raise UserError(
                    f"The model's outputs are not finite after step {step}. "
                    "Try a lower --learning-rate."
                )
            checkpoints.save(writer, weights, state, Progress(history, best, probe))
            files.write_text(out / "metrics.csv", tables.metrics_csv(history))
            say(tables.epoch_line(row, experiment.epochs, is_best=best is row))


def finalize(trainer: Trainer, variables: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    model = trainer.model
    if trainer.experiment.finalize:
        model, variables = trainer.experiment.finalize(model, variables)
    # Plain dicts of arrays, which is what comes back from a checkpoint.
    return model, flax.core.unfreeze(nn.meta.unbox(variables))


def _probe(classify: Classify, splits: Splits) -> list[list[float]]:
    batch = splits.train.images(slice(inference_batch_size(splits.train.image_shape)))
    return compute_logits(classify, batch)[:4, :100].tolist()  # a batch size already compiled


def _validate(experiment: Experiment, outcome: Outcome) -> Row:
    logits = jax.device_put(outcome.logits)
    labels = jax.nn.one_hot(outcome.dataset.labels, logits.shape[1])
    means = {
        name: float(np.mean(np.asarray(measure(logits, labels), np.float64)))
        for name, measure in {"loss": experiment.loss, **experiment.metrics}.items()
    }
    means = {"loss": means["loss"], "accuracy": outcome.accuracy} | means
    return {f"validation_{name}": mean for name, mean in means.items()}


def _improves(row: Row, best: Row, criterion: str) -> bool:
    column = f"validation_{criterion}"
    if column not in row:  # with no validation images, the last epoch is the one to score
        return True
    return row[column] < best[column] if criterion == "loss" else row[column] > best[column]


def _progress_reporter(trainer: Trainer, bar: Callable[[int, str], None]) -> Callable[[int], None]:
    epochs = trainer.experiment.epochs
    marks: list[tuple[int, float]] = []

    def report(step: int) -> None:
        now = time.perf_counter()
        if len(marks) < 2:  # the clock starts at the second report, once compilation is over
            marks.append((step, now))
        elif step > marks[1][0]:
            steps_a_second = (step - marks[1][0]) / (now - marks[1][1])
            left = round((epochs * trainer.steps_per_epoch - step) / steps_a_second)
            epoch = min(step // trainer.steps_per_epoch + 1, epochs)
            speed = f"{steps_a_second * trainer.batch_size:,.0f} images/s"
            bar(step, f"epoch {epoch}/{epochs}, {speed}, {timedelta(seconds=left)} left")

    return report
