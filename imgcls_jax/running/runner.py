"""A whole run: data, training, checkpoints, score and report."""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from imgcls_jax import cluster, files
from imgcls_jax.data.loading import canonical_name
from imgcls_jax.data.splitting import Splits
from imgcls_jax.errors import UserError
from imgcls_jax.evaluation.evaluate import evaluate_on
from imgcls_jax.evaluation.metrics import log_softmax
from imgcls_jax.experiment import Experiment
from imgcls_jax.inference import compute_logits_together
from imgcls_jax.reports import tables
from imgcls_jax.reports.model_summary import model_summary
from imgcls_jax.running.epochs import train_and_save
from imgcls_jax.running.resuming import restore
from imgcls_jax.running.validation import Validator
from imgcls_jax.runtime import gpu_advice
from imgcls_jax.runtime.process import prepare_process
from imgcls_jax.store import checkpoints, folder, held_out
from imgcls_jax.store.checkpoints import Progress
from imgcls_jax.store.config import check_processes_agree, make_config
from imgcls_jax.store.run import CHECKPOINTS, RESULT, Run, open_run
from imgcls_jax.training.loop import Loop
from imgcls_jax.training.trainer import make_trainer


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
    experiment.check()
    prepare_process()
    with folder.claim(out, run_name(script), resume) as out:
        splits = experiment.load_splits()
        try:
            _train(experiment, splits, out, script)
        except KeyboardInterrupt:
            _draw_curves_so_far(out)
            raise
        return _score(experiment, splits, out, started)


def _train(experiment: Experiment, splits: Splits, out: Path, script: Path | None) -> None:
    train = splits.train
    if experiment.patience and not len(splits.validation):
        raise UserError("--patience needs validation images. Add --validation 0.1.")
    config = make_config(experiment, run_name(script), canonical_name(experiment.data), splits)
    check_processes_agree(config, splits)
    trainer = make_trainer(experiment, train, train.labels, len(train.class_names))
    # Whatever can go wrong with the model does so here, before there are files to clean up.
    summary = model_summary(trainer.model, train.image_shape, trainer.num_classes)
    progress = checkpoints.read_progress(out / CHECKPOINTS) or Progress()
    # A checkpoint has all the weights, so a resume does not need pretrained ones again.
    state = trainer.initial_state(only_shapes_matter=progress.step > 0)
    loop = Loop(trainer, state)
    validator = Validator(trainer, state, splits, loop.room)

    cluster.by_leader(lambda: folder.record(out, config, splits))
    if progress.step:
        state, progress = restore(out, progress, trainer, state, validator)
        script = None  # the run keeps the one that took its first step
    cluster.by_leader(lambda: folder.go_on(out, config, validator.graph, script))
    advice = (
        gpu_advice.unused_gpu(),
        gpu_advice.small_batch((trainer.batch_size, *train.image_shape)),
    )
    for text in filter(None, (tables.run_header(out, config), *advice, summary)):
        folder.say(out, text)
    train_and_save(loop, state, progress, validator, out)


def _score(experiment: Experiment, splits: Splits, out: Path, started: float) -> Run:
    finished = open_run(out)
    logits_of = partial(compute_logits_together, finished.classify)
    test_logits = logits_of(splits.test)
    logits = logits_of(splits.validation) if len(splits.validation) else None

    def write() -> None:
        from imgcls_jax.reports.page import write_report  # matplotlib would delay the first step

        evaluation = evaluate_on(finished, splits.test, logits=test_logits)
        if logits is not None:
            held_out.write(out, splits.validation, np.exp(log_softmax(logits)))
        write_report(finished, splits.train, evaluation, experiment.augment)
        result = evaluation.summary() | {
            "skipped_images": len(splits.train.problems),
            "train_seconds": sum(row["seconds"] for row in finished.history),
            "total_seconds": time.perf_counter() - started,
        }
        if not (out / RESULT).exists():  # a finished run keeps its own times
            files.write_json(out / RESULT, result)
        folder.log(out, tables.result_text(result))

    cluster.by_leader(write)
    folder.say(out, f"Report: {out / 'report.html'}")
    return finished


def _draw_curves_so_far(out: Path) -> None:
    from imgcls_jax.reports.run_figures import curves

    progress = checkpoints.read_progress(out / CHECKPOINTS)
    if cluster.is_leader() and progress and progress.best:
        curves(out / "figures" / "curves.png", progress.history, int(progress.best["epoch"]))


def run_name(script: Path | None) -> str:
    return script.stem if script else "experiment"


def calling_script() -> Path | None:
    """The file of whoever called our caller. A notebook cell has none."""
    path = Path(sys._getframe(2).f_globals.get("__file__", ""))
    return path if path.is_file() else None
