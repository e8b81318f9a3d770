"""A whole run: data, training, checkpoints, score and report."""

import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imgcls_jax import cluster, files
from imgcls_jax.data.splitting import Splits
from imgcls_jax.errors import NotFinite, UserError, memory_explained
from imgcls_jax.evaluation.evaluate import evaluate_on
from imgcls_jax.evaluation.metrics import log_softmax
from imgcls_jax.experiment import Experiment
from imgcls_jax.inference import judge_each
from imgcls_jax.reports import tables
from imgcls_jax.reports.model_summary import model_summary
from imgcls_jax.running import resuming
from imgcls_jax.running.diagnosis import why_not_finite
from imgcls_jax.running.epochs import train_and_save
from imgcls_jax.running.validation import Validator
from imgcls_jax.runtime import gpu_advice
from imgcls_jax.runtime.process import prepare_process
from imgcls_jax.store import checkpoints, folder, held_out
from imgcls_jax.store.checkpoints import Progress
from imgcls_jax.store.config import check_processes_agree, make_config
from imgcls_jax.store.run import CHECKPOINTS, RESULT, Run, digest_of_split, noting_runs, open_run
from imgcls_jax.training.loop import Loop
from imgcls_jax.training.state import TrainState
from imgcls_jax.training.trainer import make_trainer

LESS_MEMORY = (
    "Start a run that needs less: take each batch in slices with --accumulate 4, or lower "
    "--image-size or --batch-size."
)


class Setup(NamedTuple):
    splits: Splits
    summary: str
    state: TrainState
    loop: Loop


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
    with folder.claim(out, run_name(script), resume) as out, memory_explained(LESS_MEMORY):
        try:
            splits = _train(experiment, out, script)
        except KeyboardInterrupt:
            _draw_curves_so_far(out)
            raise
        return _score(experiment, splits, out, started)


def _train(experiment: Experiment, out: Path, script: Path | None) -> Splits:
    if experiment.patience and not experiment.validation and not experiment.fold:
        raise UserError("--patience needs validation images. Add --validation 0.1.")
    progress = checkpoints.read_progress(out / CHECKPOINTS) or Progress()
    resuming.check_settings(out, experiment, progress)
    # Whatever can go wrong with the model does so here, before there are files to clean up.
    if progress.step:
        splits = resuming.stored_splits(out, experiment, progress)
        # A checkpoint has all the weights, so a resume does not need pretrained ones again.
        splits, summary, state, loop = _set_up(experiment, splits, only_shapes_matter=True)
    else:
        splits, summary, state, loop = _set_up_afresh(experiment)
    trainer, validator = loop.trainer, Validator(loop.trainer, state, splits, loop.room)
    config, record = (
        make_config(experiment, run_name(script), splits, validator.graph),
        splits.record(),
    )
    check_processes_agree(config, splits)

    if progress.step:
        state, progress = resuming.restore(out, progress, trainer, state, validator)
        cluster.by_leader(lambda: folder.go_on(out, config, validator.graph))
    else:
        cluster.by_leader(lambda: folder.begin(out, config, record, validator.graph, script))
        progress = replace(progress, split=digest_of_split(record))
    advice = (
        gpu_advice.unused_gpu(),
        gpu_advice.small_batch((trainer.batch_size, *trainer.image_shape)),
    )
    for text in filter(None, (tables.run_header(out, config), *advice, summary)):
        folder.say(out, text)
    try:
        train_and_save(loop, state, progress, validator, out)
    except NotFinite as error:
        cause = why_not_finite(trainer, error.step, bool(checkpoints.steps(out / CHECKPOINTS)))
        raise UserError(f"{error} {cause}") from None
    return splits


def _set_up_afresh(experiment: Experiment) -> Setup:
    """If the script turns out to use another run, split again, with that one's images in mind."""
    splits = experiment.load_splits()
    with noting_runs() as used:
        setup = _set_up(experiment, splits)
    setup.loop.trainer.check_batch_norm()
    if used <= experiment.earlier_runs():
        return setup
    aware = replace(experiment, learns_from=(*experiment.learns_from, *map(str, used)))
    return _set_up(experiment, aware.load_splits())


def _set_up(experiment: Experiment, splits: Splits, *, only_shapes_matter: bool = False) -> Setup:
    train = splits.train
    trainer = make_trainer(experiment, train, train.labels, len(train.class_names))
    summary = model_summary(trainer.model, train.image_shape, trainer.num_classes)
    state = trainer.initial_state(only_shapes_matter=only_shapes_matter)
    return Setup(splits, summary, state, Loop(trainer, state))


def _score(experiment: Experiment, splits: Splits, out: Path, started: float) -> Run:
    def for_audit(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return held_out.likeliest(np.exp(log_softmax(logits)), labels)

    finished, held = open_run(out), splits.validation
    evaluation = evaluate_on(finished, splits.test, together=True)
    opinions = judge_each(finished.classify, held, for_audit, together=True) if len(held) else None

    def write() -> None:
        from imgcls_jax.reports.page import write_report  # matplotlib would delay the first step

        if opinions is not None:
            held_out.write(out, held, opinions)
        write_report(finished, splits.train, evaluation, experiment.augment)
        seconds = time.perf_counter() - started
        with suppress(FileNotFoundError, UserError):  # a finished run keeps its own time
            seconds = finished.result["total_seconds"]
        result = evaluation.summary() | {
            "skipped_images": len(splits.train.problems),
            "train_seconds": sum(row["seconds"] for row in finished.history),
            "total_seconds": seconds,
        }
        files.write_json(out / RESULT, result)
        folder.log(out, tables.result_text(result))

    cluster.by_leader(write)
    folder.say(out, f"Report: {out / folder.REPORT}")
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
