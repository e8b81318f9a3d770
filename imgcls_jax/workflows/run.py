"""A whole run: data, training, checkpoints, score and report."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import softmax

from imgcls_jax.data.dataset import Dataset
from imgcls_jax.data.splitting import Splits
from imgcls_jax.errors import NotFinite, UserError, memory_explained
from imgcls_jax.evaluation.evaluate import evaluate_on
from imgcls_jax.evaluation.tta import tta_logits
from imgcls_jax.experiment import Experiment
from imgcls_jax.inference.batches import map_logits
from imgcls_jax.reports import tables
from imgcls_jax.run_folder import checkpoints, held_out, writer
from imgcls_jax.run_folder.checkpoints import Progress
from imgcls_jax.run_folder.config import check_processes_agree, make_config
from imgcls_jax.run_folder.reading import CHECKPOINTS, RESULT, digest_of_split
from imgcls_jax.run_folder.run import Run, open_run
from imgcls_jax.runtime import cluster, devices, files, gpu_advice
from imgcls_jax.runtime.process import prepare_process
from imgcls_jax.training.fit import fit
from imgcls_jax.training.linear_probe import head_logits
from imgcls_jax.workflows import resuming
from imgcls_jax.workflows.checks import check_experiment
from imgcls_jax.workflows.diagnosis import why_not_finite
from imgcls_jax.workflows.script import calling_script, run_name
from imgcls_jax.workflows.setup import set_up, set_up_afresh

LESS_MEMORY = (
    "Start a run that needs less: use gradient accumulation, as in --accumulate 4, or lower "
    "--image-size or --batch-size."
)


def run(
    experiment: Experiment,
    out: str | Path | None = None,
    *,
    resume: bool = False,
    script: Path | None = None,
) -> Run:
    """Train, score the best checkpoint on the test images, and write the run's folder.

    Args:
        experiment: What to train.
        out: The run's folder, which must be new. By default it is runs/NAME/TIME.
        resume: Go on from the latest checkpoint in `out`.
        script: Names the run, and is copied into it. By default it is the caller's file.

    Returns:
        The finished run, with its `result`, `history` and `variables`.

    Example:
        print(run(Experiment(data="mnist", model=models.MLP)).result["test_accuracy"])
    """
    started = time.perf_counter()
    script = script or calling_script()
    check_experiment(experiment)
    prepare_process()
    with writer.claim(out, run_name(script), resume) as out, memory_explained(LESS_MEMORY):
        try:
            splits, features = _train(experiment, out, script)
        except KeyboardInterrupt:
            _draw_curves_so_far(out)
            raise
        return _score(experiment, splits, features, out, started)


def _train(experiment: Experiment, out: Path, script: Path | None) -> tuple[Splits, Dataset | None]:
    progress = checkpoints.read_progress(out / CHECKPOINTS) or Progress()
    resuming.check_settings(out, experiment, progress)
    # Whatever can go wrong with the model does so here, before there are files to clean up.
    if progress.step:
        splits = resuming.stored_splits(out, experiment, progress)
        # A checkpoint has all the weights, so a resume does not need pretrained ones again.
        setup = set_up(experiment, splits, skip_initialise=True)
    else:
        setup = set_up_afresh(experiment)
    splits, summary, state, runner, validator, features = setup
    trainer, record = runner.trainer, splits.record()
    config = make_config(experiment, run_name(script), splits, validator.graph)
    del setup  # it would keep the initial state in memory
    check_processes_agree(config, splits)

    if progress.step:
        state, progress = resuming.restore(out, experiment, progress, trainer, state, validator)
        cluster.on_main_process(lambda: writer.refresh_artifacts(out, config, validator.graph))
    else:
        cluster.on_main_process(lambda: writer.begin(out, config, record, validator.graph, script))
        progress = replace(progress, split=digest_of_split(record))
    advice = (
        devices.precision_note(experiment.precision),
        gpu_advice.unused_gpu(),
        gpu_advice.small_batch((trainer.batch_size, *trainer.image_shape)),
    )
    for text in filter(None, (tables.run_header(out, config), *advice, summary)):
        writer.say(out, text)
    try:
        fit(runner, validator, state, progress, out)
    except NotFinite as error:
        cause = why_not_finite(trainer, error.step, bool(checkpoints.steps(out / CHECKPOINTS)))
        raise UserError(f"{error} {cause}") from None
    return splits, features


def _score(
    experiment: Experiment, splits: Splits, features: Dataset | None, out: Path, started: float
) -> Run:
    def for_audit(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return held_out.likeliest(softmax(logits.astype(float), 1), labels)

    finished, held = open_run(out), splits.validation
    evaluation = evaluate_on(finished, splits.test, together=True)
    classify, inputs = partial(tta_logits, finished.classify, experiment.tta), held
    if features and experiment.tta == "off":  # the backbone need not run again
        classify, inputs = partial(head_logits, finished.variables), features
    opinions = map_logits(classify, inputs, for_audit, together=True) if len(held) else None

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
        writer.log(out, tables.result_text(result))

    cluster.on_main_process(write)
    writer.say(out, f"Report: {out / writer.REPORT}")
    return finished


def _draw_curves_so_far(out: Path) -> None:
    from imgcls_jax.reports.run_figures import curves

    progress = checkpoints.read_progress(out / CHECKPOINTS)
    if cluster.is_main_process() and progress and progress.best:
        curves(out / "figures" / "curves.png", progress.history, int(progress.best["epoch"]))
