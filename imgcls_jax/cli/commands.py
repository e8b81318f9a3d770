"""The commands of `imgcls`. Their docstrings are the help text."""

import json as json_module
import re
import sys
from pathlib import Path
from typing import Literal

from imgcls_jax import terminal
from imgcls_jax.cli.output import report
from imgcls_jax.data.options import ReadOptions

USUAL = ReadOptions()


def evaluate(
    run: Path, /, data: str | None = None, json: bool = False, reading: ReadOptions = USUAL
) -> None:
    """Score a run's best checkpoint: loss, accuracy, size and score.

    Args:
        run: The run's folder.
        data: Other data to score on, in place of the run's test images.
        json: Print JSON.
    """
    from imgcls_jax import evaluate, open_run
    from imgcls_jax.layers.device import prepare_process
    from imgcls_jax.reports.tables import result_text

    prepare_process()
    report(evaluate(open_run(run), data, reading).summary(), result_text, json)


def predict(
    run: Path, paths: list[str], /, top_k: int = 1, json: bool = False, reading: ReadOptions = USUAL
) -> None:
    """Classify images, and print a CSV with the columns id, label and confidence.

    Args:
        run: The run's folder.
        paths: Images, folders or TFRecords.
        top_k: Add the runners-up as label_2, confidence_2 and so on.
        json: Print a line of JSON for each image.
    """
    from imgcls_jax import open_run, predict
    from imgcls_jax.layers.device import prepare_process
    from imgcls_jax.reports.tables import csv_line

    prepare_process()
    predictions = predict(open_run(run), *paths, top_k=top_k, reading=reading)
    for index, prediction in enumerate(predictions):
        row: dict[str, object] = {"id": prediction.id}
        for rank, label in enumerate(prediction.labels):
            suffix = f"_{rank + 1}" if rank else ""
            row[f"label{suffix}"] = label
            row[f"confidence{suffix}"] = round(prediction.confidences[rank], 6)
        if json:
            print(json_module.dumps(row))
        else:
            header = "" if index else csv_line(row)
            sys.stdout.write(terminal.printable(header + csv_line(row.values())))


def inspect(
    data: str,
    /,
    out: Path | None = None,
    show_class: str | None = None,
    image_size: int | None = None,
    json: bool = False,
    reading: ReadOptions = USUAL,
) -> None:
    """Show a data set's shapes, counts and bad files, and draw samples of it.

    Args:
        data: A tfds name, a folder of class folders, a CSV, an .npz or TFRecords.
        out: The folder for the figures. None: runs/inspect/NAME.
        show_class: The class to draw a grid of. None: the first.
        image_size: Stretch images to this many pixels a side, as an experiment would.
        json: Print JSON.
    """
    from imgcls_jax.data.loading import load_dataset
    from imgcls_jax.reports.inspection import inspect_dataset, inspection_text

    dataset = load_dataset(data, reading, image_size)
    out = out or Path("runs", "inspect", re.sub(r"\W+", "_", Path(dataset.name).name))
    report(inspect_dataset(dataset, out, show_class), inspection_text, json)


def pack(
    data: str,
    out: Path,
    /,
    schema: Literal["standard", "landmark"] = "standard",
    records_per_file: int = 10_000,
    gzip: bool = False,
    json: bool = False,
    reading: ReadOptions = USUAL,
) -> None:
    """Write any data set as TFRecord files, with its images at their own size.

    Args:
        data: A tfds name, a folder of class folders, a CSV, an .npz or TFRecords.
        out: A new folder for the files.
        schema: standard has image/encoded and image/class/label; landmark has image_raw (JPEG),
            landmark_id and id.
        records_per_file: The most records in one file.
        gzip: Compress the files.
        json: Print JSON.
    """
    from imgcls_jax.data.pack import pack

    def as_text(result: dict) -> str:
        counts = ", ".join(f"{count:,} {split}" for split, count in result["records"].items())
        return f"Wrote {counts} records to {out}; skipped {result['skipped']:,}."

    result = pack(
        data, out, schema=schema, records_per_file=records_per_file, compress=gzip, reading=reading
    )
    report(result, as_text, json)
