"""Scoring a saved run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imgcls_jax import files, terminal
from imgcls_jax.data.dataset import Dataset
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.errors import UserError
from imgcls_jax.evaluation.metrics import Outcome
from imgcls_jax.evaluation.score import count_numbers, score, size_mibit
from imgcls_jax.evaluation.selection import (
    has_unused_training_images,
    recorded_test_set,
    unseen_test_set,
)
from imgcls_jax.evaluation.views import with_views
from imgcls_jax.inference import Logits, compute_logits
from imgcls_jax.options import TTA, ReadOptions
from imgcls_jax.store.run import SPLIT, Run


@dataclass(frozen=True)
class Evaluation(Outcome):
    parameters: int
    best_epoch: int
    accuracy_tta: float | None

    def summary(self) -> dict[str, Any]:
        return {
            "test_accuracy": self.accuracy,
            **({} if self.accuracy_tta is None else {"test_accuracy_tta": self.accuracy_tta}),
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
    """Score the best checkpoint on the run's own test images, or on other `data`.

    Of other data it takes the test split or, if there is none, every image that the run has not
    trained on, validated on nor set aside. `tta` defaults to the run's own.
    """
    record = files.read_json(run.folder / SPLIT)
    if data is not None:
        reading = run.reading_with(reading)
        dataset = load_dataset(data, reading, run.image_shape)
        if has_unused_training_images(dataset, run.config["settings"], record):
            terminal.say("This is the run's own data, so its own test images are scored.")
            test = recorded_test_set(dataset, record)
        else:
            test = unseen_test_set(dataset, record, reading.skip_bad)
        return evaluate_on(run, test.with_classes(run.class_names), tta)
    try:
        dataset = load_dataset(run.config["source"], run.reading_with(None), run.image_shape)
    except UserError as error:
        raise UserError(f"{error}\nIf the run's data has moved, say where with --data.") from error
    test = recorded_test_set(dataset, record).with_classes(run.class_names)
    if relabelled := int((test.labels != record["test_labels"]).sum()):
        terminal.say(f"{relabelled:,} test images have been relabelled since the run.")
    return evaluate_on(run, test, tta)


def evaluate_on(
    run: Run, test: Dataset, tta: TTA | None = None, logits: Logits | None = None
) -> Evaluation:
    logits = compute_logits(run.classify, test) if logits is None else logits
    accuracy_tta = None
    if (tta := tta or run.config["settings"].get("tta", "off")) != "off":
        accuracy_tta = Outcome(test, with_views(logits, run.classify, test, tta)).accuracy
    parameters, best_epoch = count_numbers(run.variables), int(run.best["epoch"])
    return Evaluation(test, logits, parameters, best_epoch, accuracy_tta)
