"""Results as plain text."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from imgcls_jax.runtime.text import table


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"


def run_header(folder: Path, config: dict[str, Any]) -> str:
    counts = ", ".join(f"{count:,} {part}" for part, count in config["images"].items())
    shape = "x".join(map(str, config["preprocessing"]["image_shape"]))
    start = config.get("pretrained")
    return (
        f"Run:    {folder}\n"
        f"Device: {config['device']}, {config['precision']}, jax {config['versions']['jax']}\n"
        f"Data:   {config['source']}: {counts}; {shape}, {len(config['class_names'])} classes"
    ) + ("\nStart:  {source}, licence {licence}".format(**start) if start else "")


def overlap_note(config: dict[str, Any]) -> str:
    """Runs of formats 1 and 2 trained on such copies, and counted them."""
    counts = {part: config.get(f"{part}_images_with_copies") for part in ("test", "validation")}
    return "".join(
        f"\nWarning: {count:,} {part} images have exact copies among the training data."
        for part, count in counts.items()
        if count
    )


def headline_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    """Without the metrics that `result` lacks."""

    def interval(ends: list[float]) -> str:
        return " to ".join(f"{end:.1%}" for end in ends)

    rows: list[tuple[str, str, Callable[[Any], str]]] = [
        ("Test images", "test_images", "{:,}".format),
        ("Loss", "test_loss", "{:.4f}".format),
        ("Accuracy", "test_accuracy", percent),
        ("95% interval", "test_accuracy_interval", interval),
        ("Accuracy with TTA", "test_accuracy_tta", percent),
        ("Top-5 accuracy", "test_top5_accuracy", percent),
        ("Balanced accuracy", "test_balanced_accuracy", percent),
        ("Macro F1", "test_macro_f1", "{:.4f}".format),
        ("Macro AUC", "test_auc", "{:.4f}".format),
        ("Calibration error (ECE)", "test_ece", percent),
        ("Parameters", "parameters", "{:,}".format),
        ("Size (Mibit)", "size_mibit", "{:.3f}".format),
        ("Score", "score", "{:.2f}".format),
        ("Epoch scored", "best_epoch", str),
    ]
    return [(title, show(result[key])) for title, key, show in rows if result.get(key) is not None]


def baseline_note(result: dict[str, Any]) -> str:
    """A warning if the accuracy is no more than the largest class's share, or within chance."""
    largest = max(result["by_class"], key=lambda row: row["images"])
    share, accuracy = largest["images"] / result["test_images"], result["test_accuracy"]
    if share == 1 or result.get("test_accuracy_interval", [accuracy])[0] > share:
        return ""
    verdict = "no better" if accuracy <= share else "not clearly better"
    return (
        f"Warning: the model is {verdict} than always predicting the largest class, "
        f"{largest['class']!r}, which would have an accuracy of {share:.2%}."
    )


def uncertainty_note(result: dict[str, Any]) -> str:
    """In words, if the accuracy's interval is more than 15 points wide."""
    low, high = result.get("test_accuracy_interval", (0, 0))
    return (
        f"With only {result['test_images']:,} test images, the accuracy on new images may be "
        f"anywhere from {low:.0%} to {high:.0%}. More images would tell you better."
    ) * (high - low > 0.15)


def class_rows(result: dict[str, Any]) -> list[tuple[str, ...]]:
    rows = [
        (row["class"], f"{row['images']:,}", percent(row["accuracy"]), percent(row["precision"]))
        for row in result["by_class"]
    ]
    return [("Class", "Images", "Accuracy (recall)", "Precision"), *rows]


def setting_rows(config: dict[str, Any]) -> list[tuple[str, str]]:
    """Those that are set, with each function under the name that a script calls it by."""
    settings = {name: x for name, x in config["settings"].items() if name != "reading"}
    rows = []
    for name, value in (settings | config["settings"]["reading"]).items():
        text = str(value)
        if name in ("augment", "optimizer"):  # these are joined together by private functions
            text = re.sub(r"['\"\\]|(?<![\w*/])_(?=\w+\()", "", text).replace(
                "in_turn(", "compose("
            )
        if value is not None and text not in ("", "[]", "{}", "False"):
            rows.append((name, text.replace("<lambda>", "a function in the script")))
    return rows


def result_text(result: dict[str, Any]) -> str:
    notes = uncertainty_note(result), baseline_note(result)
    parts = table(class_rows(result)), table(headline_rows(result)), *notes
    return "\n\n".join(filter(None, parts))


def export_text(out: object, about: dict[str, Any]) -> str:
    if not (figures := about.get("onnx")):
        return f"Wrote {out}."

    rows = [
        ("", "Accuracy", "Largest logit difference", "Size", "One image"),
        ("The run", percent(figures["run_accuracy"]), "", "", ""),
    ]
    kinds = [kind for kind in ("float32", "int8") if kind in figures]
    for kind, x in zip(kinds, map(figures.get, kinds), strict=True):
        costs = f"{x['bytes'] / 1e6:.3f} MB", f"{x['ms_for_one_image']:.2f} ms"
        rows.append(
            (f"ONNX, {kind}", percent(x["accuracy"]), f"{x['largest_difference']:.1e}", *costs)
        )
    checked = f"checked in ONNX Runtime on {figures['images']:,} images"
    return f"{table(rows)}\nWrote {out}. Its model.onnx is in {kinds[-1]}, and was {checked}."
