"""The commands of `imgcls`. Their docstrings are the help text."""

import csv
import io
import re
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, arg

from imgcls_jax.cli.output import print_rows, report
from imgcls_jax.errors import UserError
from imgcls_jax.options import TTA, ReadOptions, Schema
from imgcls_jax.runtime import outputs, terminal

if TYPE_CHECKING:
    from imgcls_jax import Run

RunFolder = Annotated[Positional[Path], arg(metavar="RUN", help="The run's folder.")]
Data = Annotated[
    Positional[str],
    arg(
        metavar="DATA",
        help="A tfds name, a folder, a table, an archive, Parquet, arrays or TFRecords.",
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
class Train:
    """Train a pretrained network on your images. It has its own flags: see imgcls train --help."""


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
class OnNewImages(Reading):
    run: RunFolder
    paths: Annotated[Positional[tuple[str, ...]], arg(metavar="PATH...")]
    """Images, folders, or any other data."""

    def open(self) -> "Run":
        from imgcls_jax import open_run
        from imgcls_jax.runtime.process import prepare_process

        prepare_process()
        return open_run(self.run)


@dataclass(frozen=True)
class Predict(OnNewImages):
    """Classify images, and print a CSV of id, label and confidence, or a contest's submission."""

    submission: Path | None = None
    """A sample submission to fill in. A PATH named like sample_submission.csv needs no flag."""
    probabilities: bool = False
    """In a submission for two classes, give a probability even if the sample has 0s and 1s."""
    top_k: int = 1
    """Add the runners-up as label_2, confidence_2 and so on."""
    tta: TTA = "off"
    """Test-time augmentation: average the logits over mirrored or shifted copies."""

    def execute(self) -> None:
        from imgcls_jax.data.formats.table import SUFFIXES, is_submission

        tables = (x for x in map(Path, self.paths) if x.suffix.lower() in SUFFIXES)
        samples = list(filter(is_submission, tables))
        # A submission takes the sample, and at most one more path, for its images.
        if sample := self.submission or (samples[0] if samples and len(self.paths) < 3 else None):
            self.fill_in(sample, [path for path in self.paths if Path(path) != sample])
        elif self.probabilities:
            raise UserError("--probabilities is for a submission. For more classes, use --top-k.")
        else:
            self.classify()

    def classify(self) -> None:
        from imgcls_jax import predict

        def row_of(prediction: Any) -> dict[str, object]:
            row: dict[str, object] = {"id": prediction.id}
            for rank, label in enumerate(prediction.labels):
                suffix = f"_{rank + 1}" if rank else ""
                row[f"label{suffix}"] = label
                row[f"confidence{suffix}"] = round(prediction.confidences[rank], 6)
            return row

        predictions = predict(
            self.open(), *self.paths, top_k=self.top_k, tta=self.tta, reading=self.reading
        )
        print_rows(map(row_of, predictions), self.json)

    def fill_in(self, sample: Path, paths: list[str]) -> None:
        from imgcls_jax import submission

        if len(paths) > 1 or self.top_k != 1:
            raise UserError("A submission takes at most one PATH for its images, and no --top-k.")
        header, *rows = submission(
            self.open(),
            sample,
            *paths,
            probabilities=self.probabilities,
            tta=self.tta,
            reading=self.reading,
        )
        if self.json:
            print_rows((dict(zip(header, row, strict=True)) for row in rows), as_json=True)
        else:  # its ids are the contest's own, and so get no apostrophe
            csv.writer(text := io.StringIO(), lineterminator="\n").writerows([header, *rows])
            print(terminal.printable(text.getvalue()), end="")


@dataclass(frozen=True)
class Embed(OnNewImages):
    """Print a CSV of embeddings: each image's id, and what the model's last layer gets."""

    def execute(self) -> None:
        from imgcls_jax import embed

        def row_of(id: str, vector: Any) -> dict[str, object]:
            values = [float(f"{x:.7g}") for x in vector.tolist()]
            columns = {f"embedding_{place}": x for place, x in enumerate(values)}
            return {"id": id, **({"embedding": values} if self.json else columns)}

        print_rows(
            starmap(row_of, embed(self.open(), *self.paths, reading=self.reading)), self.json
        )


@dataclass(frozen=True)
class Explain(OnNewImages):
    """Draw the parts of each image that its prediction rests on, and print a CSV of the files."""

    label: str | None = None
    """The class to explain. None: the one that is predicted."""
    steps: int = 7
    """A box covers one part of the image at a time, in this many steps each way."""
    out: Path | None = None
    """A new folder for the pictures. None: runs/explain/TIME."""

    def execute(self) -> None:
        from imgcls_jax import explain
        from imgcls_jax.reports.explanations import draw_explanations

        def row_of(number: int, found: Any) -> dict[str, object]:
            stem = re.sub(r"\W+", "_", Path(found.id).stem)[:40]
            draw_explanations(path := out / f"{number}_{stem}.png", [found], inches=3)
            row = {"id": found.id, "label": found.label, "confidence": round(found.confidence, 6)}
            return row | {"picture": str(path)}

        explanations = explain(
            self.open(), *self.paths, label=self.label, steps=self.steps, reading=self.reading
        )
        with outputs.new_folder(self.out, "explain") as out:
            print_rows(starmap(row_of, enumerate(explanations, start=1)), self.json)


@dataclass(frozen=True)
class Compare(Command):
    """Rank runs by validation accuracy, and say whether their gaps are more than seed noise."""

    runs: Annotated[Positional[tuple[Path, ...]], arg(metavar="RUN...")]
    """Run folders, or folders of them."""
    out: Path | None = None
    """A new folder for the curves and the JSON. None: runs/compare/TIME."""

    def execute(self) -> None:
        from imgcls_jax import compare, comparison_text

        with outputs.new_folder(self.out, "compare") as out:
            result = compare(*self.runs, out=out)
        terminal.say(f"Figure: {out / 'comparison.png'}")
        report(result, comparison_text, self.json)


@dataclass(frozen=True)
class Export(Command):
    """Write a run's model for use elsewhere: as StableHLO and safetensors, or as ONNX."""

    run: RunFolder
    out: Annotated[Positional[Path], arg(metavar="OUT")]
    """A new folder for the files."""
    onnx: bool = False
    """Also write model.onnx, and check it beside the run."""
    int8: bool = False
    """Quantise model.onnx to about a quarter of its size. It implies --onnx."""
    data: str | None = None
    """Where the run's data is now, if it has moved."""

    def execute(self) -> None:
        from imgcls_jax import export, open_run
        from imgcls_jax.reports.tables import export_text

        about = export(open_run(self.run), self.out, onnx=self.onnx, int8=self.int8, data=self.data)
        report(about, partial(export_text, self.out), self.json)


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

        with outputs.new_folder(self.out, "audit") as out:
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
