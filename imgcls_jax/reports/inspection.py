"""What `imgcls inspect` tells about a data set."""

from pathlib import Path
from typing import Any

import numpy as np

from imgcls_jax.data.dataset import UNLABELLED, Dataset
from imgcls_jax.data.image import open_image
from imgcls_jax.data.source import Problem, list_problems
from imgcls_jax.errors import UserError, some_of
from imgcls_jax.reports import data_figures
from imgcls_jax.reports.drawing import class_key
from imgcls_jax.runtime import outputs
from imgcls_jax.runtime.text import table


def inspect_dataset(dataset: Dataset, out: Path, show_class: str | None = None) -> dict[str, Any]:
    """Draw the figures in `out`, and return the facts."""
    names = dataset.class_names
    if show_class is not None and show_class not in names:
        raise UserError(f"There is no class {show_class}. The classes are {some_of(names, 20)}.")
    outputs.own_folder(out)
    histogram = _pixel_histogram(dataset)
    data_figures.samples(out / "samples.png", dataset)
    data_figures.pixel_histogram(out / "pixel_histogram.png", histogram)
    if names:
        data_figures.class_counts(out / "class_counts.png", dataset)
        label = 0 if show_class is None else names.index(show_class)
        data_figures.one_class(out / "one_class.png", dataset, label)

    splits = [split for split in ("train", "validation", "test") if split in dataset.splits]
    values, frequency = np.arange(256), histogram.sum(0)
    mean = np.average(values, weights=frequency)
    return {
        "data": dataset.name,
        "image_shape": dataset.image_shape,
        "dtype": dataset.images(slice(0)).dtype.name,
        "images": {split: int(np.sum(dataset.splits == split)) for split in splits},
        "classes": {
            split: dataset.select(dataset.splits == split).class_counts() for split in splits
        },
        "unlabelled": int(np.sum(dataset.labels == UNLABELLED)),
        "repeats": len(dataset) - len(set(dataset.pictures.tolist())),
        "pixels": {
            "min": int(values[frequency > 0][0]),
            "max": int(values[frequency > 0][-1]),
            "mean": float(mean),
            "std": float(np.sqrt(np.average((values - mean) ** 2, weights=frequency))),
        },
        "problems": [problem._asdict() for problem in dataset.problems],
        "figures": str(out),
    }


def inspection_text(facts: dict[str, Any]) -> str:
    by_split = facts["classes"]
    names = next(iter(by_split.values()))
    rows = [(name, *(f"{counts[name]:,}" for counts in by_split.values())) for name in names]
    totals = ("All images", *(f"{count:,}" for count in facts["images"].values()))
    problems = [Problem(**problem) for problem in facts["problems"]]
    pixels = "from {min} to {max}, mean {mean:.1f}, standard deviation {std:.1f}"
    return (
        f"{table([('Class', *by_split), *rows, totals])}\n\n"
        f"Images:     {'x'.join(map(str, facts['image_shape']))} {facts['dtype']}, as decoded\n"
        f"Pixels:     {pixels.format(**facts['pixels'])}\n"
        f"Classes:    {len(names):,}\n"
        f"Unlabelled: {facts['unlabelled']:,}\n"
        f"Repeats:    {facts['repeats']:,} exact copies of another image\n"
        f"Bad inputs: {len(problems):,}{list_problems(problems)}\n"
        f"Figures:    {facts['figures']}\n{class_key(list(names))}"
    ).rstrip()


def _pixel_histogram(dataset: Dataset) -> np.ndarray:
    channels = dataset.image_shape[-1]
    counts = np.zeros((channels, 256), np.int64)
    for images in dataset.in_pieces():
        strip = images.reshape(1, -1, channels)
        counts += np.reshape(open_image(strip).histogram(), counts.shape)
    return counts
