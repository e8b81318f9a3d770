"""Writing model.onnx, and checking it beside the run."""

import json
import statistics
import timeit
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx

from imgcls_jax.data.dataset import Dataset
from imgcls_jax.data.loading import SAMPLE, load_unchecked
from imgcls_jax.data.record import Locator, recorded_test_set
from imgcls_jax.errors import UserError
from imgcls_jax.exporting.to_onnx import runtime
from imgcls_jax.exporting.to_onnx.fuse import fuse
from imgcls_jax.exporting.to_onnx.ops import to_model
from imgcls_jax.exporting.to_onnx.translate import translate
from imgcls_jax.inference.batches import compute_logits
from imgcls_jax.options import ReadOptions
from imgcls_jax.run_folder.reading import load_as_stored
from imgcls_jax.run_folder.run import Run
from imgcls_jax.runtime import terminal

TOLERANCE = 1e-3  # of a logit
LARGEST_USUAL_LOGIT = 100  # beyond it, the tolerance grows as float32's rounding does
MOST_TEST_IMAGES = 10_000
CALIBRATION_IMAGES = 512
MOST_BYTES = 2**31 - 2**24  # of one protobuf


def write_onnx(
    run: Run, path: Path, about: dict[str, Any], int8: bool, data: str | Path | None
) -> dict[str, Any]:
    """Returns the figures of the check. `about` becomes the file's metadata."""
    if sum(x.nbytes for x in jax.tree.leaves(run.inference_variables)) > MOST_BYTES:
        raise UserError("The model is over ONNX's limit of 2 GiB. Export it without --onnx.")
    images, logits = translate(run.graph, jax.tree.leaves(run.variables), run.image_shape)
    fuse(logits)
    model = to_model(images, logits)
    onnx.helper.set_model_props(
        model,
        {key: json.dumps(about[key]) for key in ("class_names", "image_shape", "fit", "bits")},
    )
    dataset, test = _own_images(run, data, needed=int8)
    checked = _others(run) if test is None else test
    expected = compute_logits(run.classify, checked)

    def accuracy(logits: np.ndarray) -> float | None:
        return None if test is None else float(np.mean(logits.argmax(1) == test.labels))

    @runtime.explained()
    def check() -> dict[str, Any]:
        session = runtime.open_session(path)
        found = compute_logits(lambda batch: session.run(None, {"images": batch})[0], checked)
        one = {"images": np.zeros((1, *run.image_shape), np.uint8)}
        seconds = timeit.repeat(lambda: session.run(None, one), number=1, repeat=25)
        return {
            "largest_difference": float(np.abs(found - expected).max()),
            "accuracy": accuracy(found),
            "bytes": path.stat().st_size,
            "ms_for_one_image": 1000 * statistics.median(seconds),
        }

    runtime.save_optimised(model, path)
    figures: dict[str, Any] = {
        "images": len(checked),
        "run_accuracy": accuracy(expected),
        "float32": check(),
    }
    allowed = TOLERANCE * max(1, np.abs(expected).max() / LARGEST_USUAL_LOGIT)
    if not (difference := figures["float32"]["largest_difference"]) <= allowed:
        raise UserError(
            f"The ONNX model's logits differ from the run's by up to {difference:.2g}, where "
            f"{allowed:.2g} is allowed, so nothing is written. ONNX computes all in float32: "
            "if the model has layers in 16 bits, make them float32. Or export without --onnx."
        )
    if int8 and dataset is not None:
        runtime.quantise(path, _some_training_images(run, dataset), run.image_shape)
        figures["int8"] = check()
    return figures


def _own_images(
    run: Run, data: str | Path | None, needed: bool
) -> tuple[Dataset | None, Dataset | None]:
    """The run's data and its test images, if they are still to be had."""
    try:
        source, reading = data or run.config["source"], run.reading_with(None)
        dataset = load_as_stored(run.config, source, reading, download=bool(data))
        test = recorded_test_set(dataset, run.record, run.class_names)
    except UserError as error:
        advice = "If the run's data has moved, say where with --data."
        if needed or data:
            raise UserError(
                f"{error}\n{'--int8 needs training images. ' * needed}{advice}"
            ) from error
        terminal.say(f"The run's test images are not at hand, so no accuracy is given. {advice}")
        return None, None
    return dataset, test.select(_evenly(len(test), MOST_TEST_IMAGES))


def _others(run: Run) -> Any:
    """Real pictures that are always at hand, in the run's shape."""
    sample = load_unchecked(SAMPLE, ReadOptions(), None).images(slice(64))
    grey = np.asarray(jax.image.resize(sample, (64, *run.image_shape), "nearest"))
    return grey // np.arange(1, run.image_shape[2] + 1, dtype=np.uint8)  # so that channels differ


def _some_training_images(run: Run, dataset: Dataset) -> Dataset:
    rows = [row for row in Locator(dataset, run.record).find("train") if row is not None]
    if not rows:
        raise UserError(
            f"{dataset.name} has none of the run's training images, which --int8 needs."
        )
    return dataset.select(np.array(rows)[_evenly(len(rows), CALIBRATION_IMAGES)])


def _evenly(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
