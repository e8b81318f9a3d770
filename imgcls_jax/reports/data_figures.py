"""Figures of a data set, before any model."""

from pathlib import Path

import numpy as np
from matplotlib.ticker import EngFormatter, NullFormatter

from imgcls_jax.data.dataset import Dataset
from imgcls_jax.reports.drawing import (
    CAPTION_WIDTH,
    class_bars,
    class_labels,
    drawable,
    figure,
    image_grid,
    pick,
)


def samples(path: Path, dataset: Dataset) -> None:
    chosen = pick(50, len(dataset))
    names = [*class_labels(dataset.class_names, CAPTION_WIDTH), "no label"]  # UNLABELLED is -1
    captions = [names[label] for label in dataset.labels[chosen]]
    title = f"{len(chosen)} of {len(dataset):,} images"
    image_grid(path, title, dataset.images(chosen), captions, columns=10)


def one_class(path: Path, dataset: Dataset, label: int) -> None:
    members = np.flatnonzero(dataset.labels == label)
    chosen = members[pick(40, len(members))]
    ends = [id.rpartition("/")[2] for id in dataset.ids[chosen]]
    title = f"{class_labels(dataset.class_names)[label]}: {len(chosen)} of {len(members):,} images"
    image_grid(path, title, dataset.images(chosen), drawable(ends, CAPTION_WIDTH))


def class_counts(path: Path, dataset: Dataset) -> None:
    counts = np.array(list(dataset.class_counts().values()))
    class_bars(path, "Images by class", class_labels(dataset.class_names), counts, "{:,.0f}")


def pixel_histogram(path: Path, counts: np.ndarray) -> None:
    """`counts` has a row of 256 for each channel."""
    colours = ("grey",) if len(counts) == 1 else ("red", "green", "blue", "grey")[: len(counts)]
    with figure(path, 6, 3.2) as drawing:
        axes = drawing.subplots()
        for band, (row, colour) in enumerate(zip(counts, colours, strict=True), start=1):
            name = colour if len(counts) in (1, 3) else f"band {band}"
            axes.stairs(row, np.arange(257) - 0.5, color=colour, label=name)
        axes.set(title="Pixel values", xlabel="value", ylabel="pixels", yscale="log")
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.legend(frameon=False)
