"""Results as plain text and CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len


def table(rows: Iterable[Sequence[object]]) -> str:
    """The first column aligned left and the others right, wide characters included."""
    cells = [[str(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for first, *others in cells:
        line = first + " " * (widths[0] - cell_len(first))
        for cell, width in zip(others, widths[1:], strict=True):
            line += " " * (2 + width - cell_len(cell)) + cell
        lines.append(line)
    return "\n".join(lines)


def csv_line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(_not_a_formula, cells))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _not_a_formula(cell: object) -> object:
    """A spreadsheet would run text that starts with = + - or @. An apostrophe stops it."""
    risky = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell)
    return f"'{cell}" if risky and not re.fullmatch(r"-\d+", str(cell)) else cell


def metrics_csv(history: list[dict[str, float]]) -> str:
    return csv_line(history[0]) + "".join(csv_line(row.values()) for row in history)


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"


def run_header(folder: Path, config: dict[str, Any]) -> str:
    counts = ", ".join(f"{count:,} {part}" for part, count in config["images"].items())
    shape = "x".join(map(str, config["preprocessing"]["image_shape"]))
    return (
        f"Run:    {folder}\n"
        f"Device: {config['device']}, {config['precision']}, jax {config['versions']['jax']}\n"
        f"Data:   {config['source']}: {counts}; {shape}, {len(config['class_names'])} classes"
    )


def overlap_note(config: dict[str, Any]) -> str:
    """Runs of formats 1 and 2 trained on such copies, and counted them."""
    counts = {part: config.get(f"{part}_images_with_copies") for part in ("test", "validation")}
    return "".join(
        f"\nWarning: {count:,} {part} images have exact copies among the training data."
        for part, count in counts.items()
        if count
    )


def epoch_line(row: dict[str, float], epochs: int, is_best: bool) -> str:
    line = f"epoch {row['epoch']:{len(str(epochs))}}/{epochs}"
    for part in ("train", "validation"):
        if f"{part}_loss" in row:
            line += f"  {part} {row[f'{part}_loss']:.4f} {row[f'{part}_accuracy']:7.2%}"
    mark = "  best" if is_best and "validation_loss" in row else ""
    return f"{line}  {row['seconds']:.1f} s{mark}"


def headline_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    with_tta = result.get("test_accuracy_tta")
    return [
        ("Test images", f"{result['test_images']:,}"),
        ("Loss", f"{result['test_loss']:.4f}"),
        ("Accuracy", percent(result["test_accuracy"])),
        *([] if with_tta is None else [("Accuracy with TTA", percent(with_tta))]),
        ("Stored numbers", f"{result['parameters']:,}"),
        ("Size (Mibit)", f"{result['size_mibit']:.3f}"),
        ("Score", f"{result['score']:.2f}"),
        ("Epoch scored", str(result["best_epoch"])),
    ]


def class_rows(result: dict[str, Any]) -> list[tuple[str, ...]]:
    rows = [
        (row["class"], f"{row['images']:,}", percent(row["accuracy"]), percent(row["precision"]))
        for row in result["by_class"]
    ]
    return [("Class", "Images", "Accuracy (recall)", "Precision"), *rows]


def result_text(result: dict[str, Any]) -> str:
    return f"{table(class_rows(result))}\n\n{table(headline_rows(result))}"
