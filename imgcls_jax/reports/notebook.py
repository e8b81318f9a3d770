"""How data, a run, an evaluation and a comparison show themselves in a notebook, as HTML."""

import base64
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from imgcls_jax.data.dataset import Dataset
from imgcls_jax.evaluation.evaluate import Evaluation
from imgcls_jax.reports import data_figures, run_figures, series_figures, tables
from imgcls_jax.reports.comparing import comparison_parts
from imgcls_jax.reports.drawing import class_key
from imgcls_jax.run_folder.reading import RESULT
from imgcls_jax.run_folder.run import Run
from imgcls_jax.runtime.terminal import printable

MOST_CLASSES = 50  # in a table


def of_dataset(dataset: Dataset) -> str:
    shape = "x".join(map(str, dataset.image_shape))
    parts = [_text(f"{len(dataset):,} images of {shape}, in {len(dataset.class_names):,} classes")]
    if len(dataset):
        parts += [_picture(data_figures.samples, dataset), _text(class_key(dataset.class_names))]
        parts += [_picture(data_figures.class_counts, dataset)] if dataset.class_names else []
    return _joined(parts)


def of_run(run: Run) -> str:
    is_finished = (run.folder / RESULT).exists()
    return _joined(
        [
            _text(tables.run_header(run.folder, run.config)),
            _picture(run_figures.curves, run.history, int(run.best["epoch"])),
            _headline(run.result) if is_finished else _text("This run has not finished."),
        ]
    )


def of_evaluation(evaluation: Evaluation) -> str:
    summary = evaluation.summary()
    header, *classes = tables.class_rows(summary)
    return _joined(
        [
            _headline(summary),
            _table(classes, header) if len(classes) <= MOST_CLASSES else "",
            _text(class_key(evaluation.dataset.class_names)),
            _picture(run_figures.confusion, evaluation),
            _picture(run_figures.highest_loss, evaluation, evaluation.hardest(16)),
        ]
    )


def of_comparison(result: dict[str, Any], histories: list) -> str:
    (header, *rows), notes = comparison_parts(result)
    picture = _picture(series_figures.comparison, result["groups"], histories)
    return _joined([_table(rows, header), _text("\n".join(notes)), picture])


def _headline(result: dict[str, Any]) -> str:
    notes = tables.uncertainty_note(result), tables.baseline_note(result)
    return "".join([_table(tables.headline_rows(result)), *map(_text, notes)])


def _joined(parts: Iterable[str]) -> str:
    """The classes keep a notebook from reading the dollar signs in a name as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _text(text: str) -> str:
    return text and f'<p style="white-space: pre-wrap">{escape(printable(text))}</p>'


def _table(rows: Iterable[Sequence[object]], header: Sequence[object] = ()) -> str:
    def row(cells: Sequence[object], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(printable(str(x)))}</{tag}>' for x in cells)}</tr>"

    return f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"


def _picture(draw: Callable[..., None], *arguments: Any) -> str:
    with TemporaryDirectory() as folder:
        draw(path := Path(folder, "figure.png"), *arguments)
        data = base64.b64encode(path.read_bytes()).decode()
    return f'<img alt="{draw.__name__.replace("_", " ")}" src="data:image/png;base64,{data}">'
