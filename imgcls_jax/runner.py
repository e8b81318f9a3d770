"""A whole run: data, training, checkpoints, score and report."""

import inspect
import math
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
from imgcls_jax.data.dataset import Dataset
from imgcls_jax.data.loading import canonical_name, load_splits
from imgcls_jax.errors import Interrupted, UserError
from imgcls_jax.evaluation.evaluate import evaluate_on
from imgcls_jax.evaluation.metrics import Outcome, compute_logits
from imgcls_jax.experiment import Experiment
from imgcls_jax.layers import device
from imgcls_jax.reports import tables
from imgcls_jax.reports.model_summary import model_summary
from imgcls_jax.store import checkpoints, folder
from imgcls_jax.store.checkpoints import Row
from imgcls_jax.store.graph import export_graph, load_graph
from imgcls_jax.store.run import CHECKPOINTS, GRAPH, RESULT, Run, open_run
from imgcls_jax.training.calibration import make_calibration
from imgcls_jax.training.loop import Loop, Trainer, make_trainer
from imgcls_jax.training.state import TrainState


def run(
    experiment: Experiment,
    out: str | Path | None = None,
    *,
    resume: bool = False,
    script: Path | None = None,
) -> Run:
    """Train, score the best checkpoint and write the run folder, runs/NAME/TIME unless `out`.

    `script` names the run and is copied into it. It defaults to the caller's file.
    """
    started = time.perf_counter()
    script = script or calling_script()
    out = None if out is None else Path(out).expanduser()
    experiment.check()
    folder.check_target(out, resume)
    device.prepare_process()

    splits = load_splits(experiment)
    train = splits.train
    device.check_fits(train.nbytes)
    trainer = make_trainer(experiment, train.images(), train.labels, len(train.class_names))
    # Whatever can go wrong with the model does so here, before there is a folder to clean up.
    summary = model_summary(trainer.model, train.image_shape, trainer.num_classes)
    state = trainer.initial_state()
    loop = Loop(trainer, state)
    graph = export_graph(
        *_finalize(trainer, state.variables), train.image_shape, experiment.pixel_range
    )

    config = folder.make_config(
        experiment, run_name(script), canonical_name(experiment.data), splits
    )
    if resume and out:
        folder.check_unchanged(out, config, splits)
    else:
        out = folder.create(out, config, splits, script)

    with folder.open_log(out) as log:

        def say(text: str) -> None:
            terminal.say(text)
            print(terminal.printable(text), file=log)

        say(tables.run_header(out, config))
        if advice := device.unused_gpu_advice():
            say(advice)
        say(summary)
        try:
            _train(loop, state, splits.validation, graph, out, say)
        except KeyboardInterrupt:
            raise Interrupted(out) from None

        finished = open_run(out)
        evaluation = evaluate_on(finished, splits.test)
        result = evaluation.summary() | {
            "skipped_images": len(train.problems),
            "train_seconds": sum(row["seconds"] for row in finished.history),
        }
        from imgcls_jax.reports.page import write_report  # matplotlib would delay the first step

        write_report(finished, train, evaluation, experiment.augment)
        if not (resume and (out / RESULT).exists()):  # a finished run keeps its own times
            result["total_seconds"] = time.perf_counter() - started
            files.write_json(out / RESULT, result)
        print(tables.result_text(result), file=log)
        say(f"Report: {out / 'report.html'}")
    return finished


def run_name(script: Path | None) -> str:
    return script.stem if script else "experiment"


def calling_script() -> Path | None:
    """The file of whoever called our caller. A notebook cell has none."""
    path = Path(inspect.stack(context=0)[2].frame.f_globals.get("__file__", ""))
    return path if path.is_file() else None


def _train(
    loop: Loop,
    state: TrainState,
    validation: Dataset,
    graph: bytes,
    out: Path,
    say: Callable[[str], None],
) -> None:
    trainer, experiment = loop.trainer, loop.trainer.experiment
    history, best = checkpoints.read_progress(out / CHECKPOINTS)
    if history:
        state = checkpoints.load_state(out / CHECKPOINTS, int(history[-1]["step"]), like=state)
        say(f"Resuming after epoch {len(history)}.")
    with files.atomic(out / GRAPH) as draft:
        draft.write_bytes(graph)
    forward, calibrate = load_graph(graph), make_calibration(trainer)

    total_steps = experiment.epochs * trainer.steps_per_epoch
    with (
        checkpoints.open_writer(out / CHECKPOINTS) as writer,
        terminal.progress(total_steps) as bar,
    ):
        show_progress = _progress_reporter(trainer, bar)
        for epoch in range(len(history) + 1, experiment.epochs + 1):
            started = time.perf_counter()
            state, means = loop.run_epoch(state, show_progress)
            _, weights = _finalize(trainer, calibrate(state.variables))
            step = int(state.step)
            row: Row = {"epoch": epoch, "step": step}
            row |= {f"train_{name}": means[name] for name in ("loss", "accuracy")}
            row |= {f"train_{name}": means[name] for name in experiment.metrics}
            if len(validation):
                logits = compute_logits(partial(forward, weights), validation)
                row |= _validate(experiment, Outcome(validation, logits), step)
            row["learning_rate"] = float(np.asarray(trainer.schedule(step - 1)))
            row["gradient_norm"] = means["gradient_norm"]
            row["seconds"] = time.perf_counter() - started

            history = [*history, row]
            if best is None or _improves(row, best, experiment.keep_best):
                best = row
            checkpoints.save(writer, weights, state, history, best)
            files.write_text(out / "metrics.csv", tables.metrics_csv(history))
            say(tables.epoch_line(row, experiment.epochs, is_best=best is row))


def _finalize(trainer: Trainer, variables: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    model, finalize = trainer.model, trainer.experiment.finalize
    if finalize:
        model, variables = finalize(model, variables)
    # Plain dicts of arrays, which is what comes back from a checkpoint.
    return model, flax.core.unfreeze(nn.meta.unbox(variables))


def _validate(experiment: Experiment, outcome: Outcome, step: int) -> Row:
    if not math.isfinite(outcome.loss):
        raise UserError(
            f"The validation loss is not finite after step {step}. Try a lower --learning-rate."
        )
    row = {"validation_loss": outcome.loss, "validation_accuracy": outcome.accuracy}
    for name, metric in experiment.metrics.items():
        labels = jax.nn.one_hot(outcome.dataset.labels, outcome.logits.shape[1])
        row[f"validation_{name}"] = float(metric(jax.device_put(outcome.logits), labels).mean())
    return row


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
