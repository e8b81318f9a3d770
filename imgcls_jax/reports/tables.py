"""Results as plain text."""

from pathlib import Path
from typing import Any

from imgcls_jax.runtime.text import table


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


def headline_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    with_tta = result.get("test_accuracy_tta")
    return [
        ("Test images", f"{result['test_images']:,}"),
        ("Loss", f"{result['test_loss']:.4f}"),
        ("Accuracy", percent(result["test_accuracy"])),
        *([] if with_tta is None else [("Accuracy with TTA", percent(with_tta))]),
        ("Parameters", f"{result['parameters']:,}"),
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
