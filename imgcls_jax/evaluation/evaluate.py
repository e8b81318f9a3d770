"""Scoring a saved run."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from imgcls_jax import metrics
from imgcls_jax.data.dataset import Dataset
from imgcls_jax.data.loading import trusted
from imgcls_jax.data.record import recorded_test_set
from imgcls_jax.errors import UserError
from imgcls_jax.evaluation.outcome import Outcome, verdicts
from imgcls_jax.evaluation.score import count_parameters, score, size_mibit
from imgcls_jax.evaluation.selection import is_scored_as_recorded, unseen_test_set
from imgcls_jax.evaluation.tta import tta_logits
from imgcls_jax.inference.batches import Classify, Logits, compute_logits, map_logits
from imgcls_jax.options import TTA, ReadOptions
from imgcls_jax.run_folder.reading import load_as_stored
from imgcls_jax.run_folder.run import Run
from imgcls_jax.runtime import terminal

MOST_LOGITS_KEPT = 2**22  # the AUC needs them twice. Any more are computed again, and not stored.


@dataclass(frozen=True)
class Evaluation(Outcome):
    """A run's figures on a test set: `accuracy`, `loss`, `by_class()` and all in `summary()`."""

    parameters: int
    best_epoch: int
    accuracy_tta: float | None
    auc: float | None  # None if the test images are all of one class
    classify: Classify = field(repr=False)

    @cached_property
    def logits(self) -> Logits:
        """Of every image. They are computed only when asked for, since they can be large."""
        return compute_logits(self.classify, self.dataset)

    def _repr_html_(self) -> str:
        from imgcls_jax.reports.notebook import of_evaluation

        return of_evaluation(self)

    def summary(self) -> dict[str, Any]:
        """The figures that `imgcls evaluate --json` prints."""
        has_top5 = len(self.dataset.class_names) > 5
        return {
            "test_accuracy": self.accuracy,
            **({} if self.accuracy_tta is None else {"test_accuracy_tta": self.accuracy_tta}),
            "test_accuracy_interval": self.accuracy_interval,
            **({"test_top5_accuracy": self.top5_accuracy} if has_top5 else {}),
            "test_balanced_accuracy": self.balanced_accuracy,
            "test_macro_f1": self.macro_f1,
            "test_auc": self.auc,
            "test_ece": self.ece,
            "test_loss": self.loss,
            "test_images": len(self.dataset),
            "parameters": self.parameters,
            "size_mibit": size_mibit(self.parameters),
            "score": score(self.accuracy, self.parameters),
            "best_epoch": self.best_epoch,
            "by_class": self.by_class(),
        }


def evaluate(
    run: Run,
    data: str | Path | None = None,
    reading: ReadOptions | None = None,
    tta: TTA | None = None,
) -> Evaluation:
    """Score a run's best checkpoint on test images.

    Args:
        run: From `run` or `open_run`.
        data: None scores the run's own test images. Of other data it takes the split that is held
            out or, if there is none, every image that the run has not used or set aside.
        reading: How to read `data`. None: as the run read its own.
        tta: The test-time augmentation for `accuracy_tta`. None: the run's own.

    Returns:
        `accuracy`, `accuracy_interval`, `top5_accuracy`, `balanced_accuracy`, `macro_f1`, `auc`,
        `ece`, `loss`, `by_class()` and `summary()`. For each image of its `dataset`, it has the
        `logits`, `predictions`, `confidences` and `losses`.

    Example:
        evaluate(open_run("runs/quickstart/TIME")).accuracy
    """
    record, own_reading = run.record, run.reading_with(None)
    if data is None:
        if replace(run.reading_with(reading), skip_bad=False) != own_reading:
            raise UserError("Flags such as --label-key are for other data. Name it with --data.")
        try:
            dataset = load_as_stored(run.config, run.config["source"], own_reading, download=False)
        except UserError as error:
            advice = "If the run's data has moved, say where with --data."
            raise UserError(f"{error}\n{advice}") from error
    else:
        given, reading = reading, run.reading_with(reading)
        dataset = load_as_stored(run.config, data, reading)
        if not is_scored_as_recorded(dataset, run.config["settings"], record):
            if dataset.doubt and reading != given:  # other data need not have the run's columns
                plain = replace(reading, split_key=None, group_key=None)
                dataset = load_as_stored(run.config, data, plain)
            test = unseen_test_set(trusted(dataset), record, reading.skip_bad)
            return evaluate_on(run, test.with_classes(run.class_names), tta)
        terminal.say("This is the run's own data, so its own test images are scored.")
    test = recorded_test_set(dataset, record, run.class_names)
    if relabelled := int((test.labels != record["test_labels"]).sum()):
        terminal.say(f"{relabelled:,} test images have been relabelled since the run.")
    return evaluate_on(run, test, tta)


def evaluate_on(
    run: Run, test: Dataset, tta: TTA | None = None, *, together: bool = False
) -> Evaluation:
    """`together`: every process of the job calls this, and they share the work."""
    tta = tta or run.config["settings"].get("tta", "off")

    def classify(batch: np.ndarray) -> Any:
        plain = run.classify(batch)
        if tta == "off":
            return plain
        return jnp.stack([plain, tta_logits(run.classify, tta, batch, plain)], axis=1)

    keeps_logits = len(test) * len(test.class_names) <= MOST_LOGITS_KEPT

    def judge(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        each = logits.reshape(len(logits), -1, logits.shape[-1])
        plain, is_right_with_tta = each[:, 0], each[:, -1].argmax(1) == labels
        kept = [plain] if keeps_logits else []
        return np.column_stack([verdicts(plain, labels), is_right_with_tta, *kept])

    rows = map_logits(classify, test, judge, together=together)
    judged, is_right_with_tta, logits = np.split(rows, [4, 5], axis=1)  # there are four verdicts
    shares = metrics.auc_shares(-Outcome(test, judged).losses, test.labels)
    if keeps_logits:
        auc = float(shares(logits, test.labels).sum())
    else:
        auc = float(map_logits(run.classify, test, shares, together=together).sum())
    return Evaluation(
        dataset=test,
        verdicts=judged.copy(),  # so that the logits are freed
        parameters=count_parameters(run.inference_variables),
        best_epoch=int(run.best["epoch"]),
        accuracy_tta=None if tta == "off" else float(is_right_with_tta.mean()),
        auc=None if math.isnan(auc) else min(auc, 1.0),
        classify=run.classify,
    )
