"""The commands of `imgcls`. Their docstrings are the help text."""

import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from imgcls_jax.cli.output import report
from imgcls_jax.options import TTA, ReadOptions, Schema
from imgcls_jax.runtime import files, terminal

RunFolder = Annotated[Positional[Path], arg(metavar="RUN", help="The run's folder.")]
Data = Annotated[
    Positional[str],
    arg(
        metavar="DATA", help="A tfds name, a folder of class folders, a CSV, an .npz or TFRecords."
    ),
]


@dataclass(frozen=True, kw_only=True)
class Command:
    json: bool = False
    """Print JSON."""


@dataclass(frozen=True, kw_only=True)
class Reading(Command):
    reading: ReadOptions = field(default_factory=ReadOptions)


@dataclass(frozen=True)
class OnImages(Reading):
    data: Data
    image_size: int | None = None
    """Resize images to this many pixels a side, as an experiment would."""


@dataclass(frozen=True)
class Evaluate(Reading):
    """Score a run's best checkpoint: loss, accuracy, size and score."""

    run: RunFolder
    data: str | None = None
    """Other data to score on, in place of the run's test images."""
    tta: TTA | None = None
    """Also score with this test-time augmentation. None: as the run did."""

    def execute(self) -> None:
        from imgcls_jax import evaluate, open_run
        from imgcls_jax.reports.tables import result_text
        from imgcls_jax.runtime.process import prepare_process

        prepare_process()
        evaluation = evaluate(open_run(self.run), self.data, self.reading, self.tta)
        report(evaluation.summary(), result_text, self.json)


@dataclass(frozen=True)
class Predict(Reading):
    """Classify images, and print a CSV with the columns id, label and confidence."""

    run: RunFolder
    paths: Annotated[Positional[tuple[str, ...]], arg(metavar="PATH...")]
    """Images, folders or TFRecords."""
    top_k: int = 1
    """Add the runners-up as label_2, confidence_2 and so on."""
    tta: TTA = "off"
    """Test-time augmentation: average the logits over mirrored or shifted copies."""

    def execute(self) -> None:
        from imgcls_jax import open_run, predict
        from imgcls_jax.runtime.process import prepare_process
        from imgcls_jax.runtime.text import csv_line

        prepare_process()
        run = open_run(self.run)
        predictions = predict(
            run, *self.paths, top_k=self.top_k, tta=self.tta, reading=self.reading
        )
        for index, prediction in enumerate(predictions):
            row: dict[str, object] = {"id": prediction.id}
            for rank, label in enumerate(prediction.labels):
                suffix = f"_{rank + 1}" if rank else ""
                row[f"label{suffix}"] = label
                row[f"confidence{suffix}"] = round(prediction.confidences[rank], 6)
            if self.json:
                print(json.dumps(row))
            else:
                header = "" if index else csv_line(row)
                sys.stdout.write(terminal.printable(header + csv_line(row.values())))


@dataclass(frozen=True)
class Compare(Command):
    """Rank runs by validation accuracy, and say whether their gaps are more than seed noise."""

    runs: Annotated[Positional[tuple[Path, ...]], arg(metavar="RUN...")]
    """Run folders, or folders of them."""
    out: Path | None = None
    """A new folder for the curves and the JSON. None: runs/compare/TIME."""

    def execute(self) -> None:
        from imgcls_jax import compare, comparison_text

        with files.new_folder(self.out, "compare") as out:
            result = compare(*self.runs, out=out)
        terminal.say(f"Figure: {out / 'comparison.png'}")
        report(result, comparison_text, self.json)


@dataclass(frozen=True)
class Export(Command):
    """Write a run's model as StableHLO, safetensors and class names, for use elsewhere."""

    run: RunFolder
    out: Annotated[Positional[Path], arg(metavar="OUT")]
    """A new folder for the files."""

    def execute(self) -> None:
        from imgcls_jax import export, open_run

        report(export(open_run(self.run), self.out), lambda _: f"Wrote {self.out}.", self.json)


@dataclass(frozen=True)
class Inspect(OnImages):
    """Show a data set's shapes, counts and bad files, and draw samples of it."""

    out: Path | None = None
    """A new folder for the figures, or an earlier one. None: runs/inspect/NAME."""
    show_class: str | None = None
    """The class to draw a grid of. None: the first."""

    def execute(self) -> None:
        from imgcls_jax.data.loading import load_dataset
        from imgcls_jax.reports.inspection import inspect_dataset, inspection_text

        dataset = load_dataset(self.data, self.reading, self.image_size)
        out = self.out or Path("runs", "inspect", re.sub(r"\W+", "_", Path(dataset.name).name))
        report(inspect_dataset(dataset, out, self.show_class), inspection_text, self.json)


@dataclass(frozen=True)
class Audit(OnImages):
    """Find copies, leaks into the test set, blank and bad images, and likely wrong labels."""

    run: Path | None = None
    """A run on this data, or the folder that --folds wrote, to judge the labels by."""
    out: Path | None = None
    """A new folder for the pictures, audit.json and leave_out.csv. None: runs/audit/TIME."""

    def execute(self) -> None:
        from imgcls_jax.audit.findings import find_faults
        from imgcls_jax.data.loading import load_dataset
        from imgcls_jax.reports.audit import audit_text, write_audit

        with files.new_folder(self.out, "audit") as out:
            dataset = load_dataset(self.data, self.reading, self.image_size)
            faults = find_faults(dataset, self.run)
            write_audit(out, dataset, faults)
        terminal.say(f"Pictures, audit.json and leave_out.csv: {out}")
        report(faults, audit_text, self.json)


@dataclass(frozen=True)
class Pack(Reading):
    """Write any data set as TFRecord files, with its images at their own size."""

    data: Data
    out: Annotated[Positional[Path], arg(metavar="OUT")]
    """A new folder for the files."""
    schema: Schema = "standard"
    """standard: image/encoded, image/class/label. landmark: image_raw (JPEG), landmark_id, id."""
    records_per_file: int = 10_000
    """The most records in one file."""
    gzip: bool = False
    """Compress the files."""

    def execute(self) -> None:
        from imgcls_jax.data.pack import pack

        def as_text(result: dict) -> str:
            counts = ", ".join(f"{count:,} {split}" for split, count in result["records"].items())
            return f"Wrote {counts} records to {self.out}; skipped {result['skipped']:,}."

        result = pack(
            self.data,
            self.out,
            schema=self.schema,
            records_per_file=self.records_per_file,
            compress=self.gzip,
            reading=self.reading,
        )
        report(result, as_text, self.json)
