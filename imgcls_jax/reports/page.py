"""A run's figures, and report.html, which holds them all and needs no other file."""

import base64
from pathlib import Path

import jinja2
import numpy as np

from imgcls_jax.data.batch import Augmentation
from imgcls_jax.data.dataset import Dataset
from imgcls_jax.evaluation.evaluate import Evaluation
from imgcls_jax.evaluation.explain import explain_image
from imgcls_jax.inference.batches import inference_batch_size
from imgcls_jax.reports import data_figures, run_figures, tables
from imgcls_jax.reports.drawing import class_key
from imgcls_jax.reports.explanations import draw_explanations
from imgcls_jax.run_folder.run import Run
from imgcls_jax.runtime import files


def write_report(
    run: Run, train: Dataset, evaluation: Evaluation, augment: Augmentation | None
) -> None:
    folder = run.folder / "figures"
    hardest = evaluation.hardest(16)
    run_figures.curves(folder / "curves.png", run.history, evaluation.best_epoch)
    run_figures.class_accuracy(folder / "class_accuracy.png", evaluation)
    run_figures.confusion(folder / "confusion.png", evaluation)
    run_figures.reliability(folder / "reliability.png", evaluation)
    run_figures.predictions(folder / "predictions.png", evaluation)
    run_figures.highest_loss(folder / "highest_loss.png", evaluation, hardest)
    run_figures.probabilities(folder / "probabilities.png", evaluation)
    _explain_mistakes(folder / "explained.png", run, evaluation, hardest)
    data_figures.samples(folder / "samples.png", train)
    if augment:
        run_figures.augmented_samples(folder / "augmented.png", train, augment)

    names, test, summary = run.class_names, evaluation.dataset, evaluation.summary()
    confused = [(names[a], names[b], count) for a, b, count in evaluation.most_confused(10)]
    losses = [
        (test.ids[i], names[test.labels[i]], names[evaluation.predictions[i]], f"{loss:.2f}")
        for i, loss in zip(hardest, evaluation.losses[hardest], strict=True)
    ]
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        config=run.config,
        settings=tables.setting_rows(run.config),
        key=class_key(names),
        overlap=tables.overlap_note(run.config),
        baseline=tables.baseline_note(summary),
        uncertainty=tables.uncertainty_note(summary),
        headline=tables.headline_rows(summary),
        classes=tables.class_rows(summary),
        confused=[("True class", "Taken for", "Images"), *confused],
        losses=[("Image", "True class", "Predicted", "Loss"), *losses],
        skipped=[(problem.id, problem.reason) for problem in train.problems],
        figures={x.stem: base64.b64encode(x.read_bytes()).decode() for x in folder.glob("*.png")},
    )
    files.write_text(run.folder / "report.html", page)


def _explain_mistakes(path: Path, run: Run, evaluation: Evaluation, hardest: np.ndarray) -> None:
    """Few and coarse, since each step of the box costs two predictions."""
    test, names = evaluation.dataset, run.class_names
    # The batch size that scoring has already compiled.
    size = inference_batch_size(test.image_shape, len(test))
    wrong = hardest[~evaluation.is_right[hardest]][:3]
    explanations = [
        explain_image(run, test.ids[i], image, names[evaluation.predictions[i]], 3, size)
        for i, image in zip(wrong, test.images(wrong), strict=True)
    ]
    if explanations:
        draw_explanations(path, explanations, inches=1.25)
    else:  # one that is there is of earlier weights
        path.unlink(missing_ok=True)
