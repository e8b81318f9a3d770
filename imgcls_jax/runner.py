"""A whole run: data, training, checkpoints, score and report."""

import inspect
import time
from pathlib import Path

from imgcls_jax import files, terminal
from imgcls_jax.data.loading import canonical_name, load_splits
from imgcls_jax.epochs import finalize, train_and_save
from imgcls_jax.errors import Interrupted, UserError
from imgcls_jax.evaluation.evaluate import evaluate_on
from imgcls_jax.experiment import Experiment
from imgcls_jax.layers import device
from imgcls_jax.reports import tables
from imgcls_jax.reports.model_summary import model_summary
from imgcls_jax.store import checkpoints, folder
from imgcls_jax.store.graph import export_graph
from imgcls_jax.store.run import CHECKPOINTS, RESULT, Run, open_run
from imgcls_jax.training.loop import Loop, make_trainer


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
    if experiment.patience and not len(splits.validation):
        raise UserError("--patience needs validation images. Add --validation 0.1.")
    device.check_fits(train.nbytes)
    trainer = make_trainer(experiment, train.images(), train.labels, len(train.class_names))
    # Whatever can go wrong with the model does so here, before there is a folder to clean up.
    summary = model_summary(trainer.model, train.image_shape, trainer.num_classes)
    # A checkpoint has all the weights, so a resume does not need pretrained ones again.
    progress = checkpoints.read_progress(out / CHECKPOINTS) if resume and out else None
    state = trainer.initial_state(only_shapes_matter=progress is not None)
    loop = Loop(trainer, state)
    graph = export_graph(
        *finalize(trainer, state.variables), train.image_shape, experiment.pixel_range
    )

    config = folder.make_config(
        experiment, run_name(script), canonical_name(experiment.data), splits
    )
    if resume and out:
        folder.take_up(out, config, splits)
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
            train_and_save(loop, state, splits, graph, out, say)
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
