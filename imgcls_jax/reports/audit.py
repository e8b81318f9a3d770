"""What `imgcls audit` writes and prints."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from imgcls_jax.audit.findings import to_leave_out
from imgcls_jax.audit.suspects import Finding
from imgcls_jax.data.dataset import Dataset
from imgcls_jax.reports.drawing import CAPTION_WIDTH, class_bars, class_labels, drawable, image_grid
from imgcls_jax.runtime import files
from imgcls_jax.runtime.text import csv_line, table

MOST_SHOWN = 48
GROUPS = {
    "duplicates": "Groups of copies",
    "labels_conflict": "Copies under different labels",
    "leaks_test": "Test images with a copy in training",
}
IMAGES = {
    "blank": "Blank images",
    "suspect_labels": "Labels that the model disputes",
    "strangers": "Images that fit no class well",
}


def write_audit(out: Path, dataset: Dataset, faults: dict[str, Any]) -> None:
    files.write_json(out / "audit.json", faults)
    rows = [("id", "reason"), *to_leave_out(faults).items()]
    # The mark makes a spreadsheet read it as UTF-8, and so save it that way again.
    files.write_text(out / "leave_out.csv", "\ufeff" + "".join(map(csv_line, rows)))
    for kind, title in GROUPS.items():
        if groups := _groups(faults, kind):
            # From the closest to the most doubtful, so that the picture is a fair sample.
            spread = np.unique(np.linspace(0, len(groups) - 1, MOST_SHOWN // 2).astype(int))
            images = [image for place in spread for image in _most_unlike(groups[place], kind)]
            title += f": a pair from {len(spread)} of {len(groups):,}"
            _draw(out / f"{kind}.png", title, dataset, images)
    for kind, title in IMAGES.items():
        if images := faults.get(kind, [])[:MOST_SHOWN]:
            _draw(out / f"{kind}.png", f"{title}: the first {len(images)}", dataset, images)
    if counts := faults["training_images_by_class"]:
        values = np.array(list(counts.values()))
        class_bars(
            out / "classes.png",
            "Training images by class",
            class_labels(list(counts)),
            values,
            "{:,.0f}",
        )


def audit_text(faults: dict[str, Any]) -> str:
    groups = faults["duplicates"]
    counts = {
        "Images": faults["images"],
        "Groups of exact copies": sum(group["exact"] for group in groups),
        "Groups with near copies": sum(not group["exact"] for group in groups),
        "Groups under different labels": len(_groups(faults, "labels_conflict")),
        GROUPS["leaks_test"]: sum(
            image["split"] == "test"
            for group in _groups(faults, "leaks_test")
            for image in group["images"]
        ),
        "Blank images": len(faults["blank"]),
        "Training images with no label": len(faults["unlabelled"]),
        "Unreadable inputs": len(faults["unreadable"]),
        "Classes under a third of the largest": len(faults["scarce_classes"]),
    }
    if "images_judged" in faults:
        counts["Images with a held-out prediction"] = faults["images_judged"]
        counts["Likely wrong labels"] = sum(x["confident"] for x in faults["suspect_labels"])
    counts["Listed in leave_out.csv"] = len(to_leave_out(faults))
    return table((name, f"{count:,}") for name, count in counts.items())


def _groups(faults: dict[str, Any], kind: str) -> list[dict[str, Any]]:
    return [group for group in faults["duplicates"] if kind == "duplicates" or group[kind]]


def _most_unlike(group: dict[str, Any], kind: str) -> tuple[Finding, Finding]:
    """Two images that show the fault."""
    key = "split" if kind == "leaks_test" else "label"
    ordered = sorted(group["images"], key=lambda image: (image[key] == "test", str(image[key])))
    return ordered[0], ordered[-1]


def _draw(path: Path, title: str, dataset: Dataset, images: Sequence[Finding]) -> None:
    def caption(image: Finding) -> str:
        note = f"or {image['predicted']}?" if "predicted" in image else image["split"]
        lines = image["id"].rpartition("/")[2], image["label"] or "no label", note
        return "\n".join(drawable([line], CAPTION_WIDTH)[0] for line in lines)

    pixels = dataset.images(np.array([image["row"] for image in images]))
    image_grid(path, title, pixels, [caption(image) for image in images])
