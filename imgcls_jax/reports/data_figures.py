"""Figures of a data set, before any model."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.ticker import EngFormatter, NullFormatter

from imgcls_jax.data.dataset import Dataset
from imgcls_jax.reports.drawing import BLUE, class_labels, drawable, figure, image_grid

CAPTION_WIDTH = 18
MOST_BARS = 100


def pick(count: int, among: int) -> np.ndarray:
    """Up to `count` places, the same ones every time."""
    return np.random.default_rng(0).choice(among, min(count, among), replace=False)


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


def class_bars(
    path: Path, title: str, labels: Sequence[str], values: np.ndarray, form: str
) -> None:
    """A bar a class, in columns of 50. Of more than 100 classes, the lowest."""
    shown = np.sort(np.argsort(values, kind="stable")[:MOST_BARS])
    if len(shown) < len(values):
        title += f": the lowest {len(shown)} of {len(values):,}"
    names = np.array(labels, object)
    columns = np.array_split(shown, math.ceil(len(shown) / 50))
    size = 5.5 * len(columns), 0.8 + 0.2 * len(columns[0])
    with figure(path, *size, names[shown].tolist()) as drawing:
        drawing.suptitle(title)
        panels = drawing.subplots(1, len(columns), squeeze=False)[0]
        for axes, part in zip(panels, columns, strict=True):
            bars = axes.barh(range(len(part)), values[part], tick_label=names[part], color=BLUE)
            axes.bar_label(bars, fmt=form, padding=3, fontsize=8)
            limit = 1.15 * (values[shown].max() or 1)
            axes.set(xlim=(0, limit), ylim=(len(part) - 0.4, -0.6), xticks=[])
            axes.spines["bottom"].set_visible(False)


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
