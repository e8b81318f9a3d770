"""Figures of a search: runs side by side, and the learning-rate finder."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter

from imgcls_jax.reports.comparing import group_label, rank_label
from imgcls_jax.reports.drawing import BLUE, GREEN, ORANGE, RED, drawable, figure

History = list[dict[str, float]]


def comparison(path: Path, groups: list[dict[str, Any]], histories: list[list[History]]) -> None:
    """A line and a dot for each run of each group."""
    labels = drawable(
        [f"{rank_label(group, groups)} {group_label(group)}" for group in groups], 110
    )
    with figure(path, 11, 3.6 + 0.2 * len(groups), labels) as drawing:
        losses, accuracies, final = drawing.subplots(1, 3, width_ratios=(3, 3, 2))
        for place, (group, runs) in enumerate(zip(groups, histories, strict=True)):
            colour = (BLUE, ORANGE, GREEN, RED)[place] if place < 4 else f"C{place}"
            for history, (part, style) in product(runs, (("train", ":"), ("validation", "-"))):
                for axes, measure in ((losses, "loss"), (accuracies, "accuracy")):
                    values = [row.get(f"{part}_{measure}", np.nan) for row in history]
                    line = {"color": colour, "linewidth": 0.9, "marker": "." * (len(values) < 4)}
                    axes.plot([row["step"] for row in history], values, style, **line)
            summary = group["validation_accuracy"] or {"values": []}
            dots = summary["values"]
            final.plot([place] * len(dots), dots, "o", color=colour, label=labels[place])
            if dots:
                final.hlines(summary["mean"], place - 0.25, place + 0.25, color=colour)
        losses.set(title="Loss: validation, and training dotted", xlabel="step")
        accuracies.set(title="Accuracy", xlabel="step")
        final.set(title="Validation accuracy as scored", xlim=(-0.6, len(groups) - 0.4))
        final.set_xticks(range(len(groups)), [rank_label(group, groups) for group in groups])
        for axes in (accuracies, final):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        drawing.legend(loc="outside lower left", frameon=False)


def lr_finder_curve(path: Path, result: dict[str, Any], smooth: list[float]) -> None:
    rate = result["suggested_rate"]
    with figure(path, 6, 3.6) as drawing:
        axes = drawing.subplots()
        axes.plot(result["rates"], result["losses"], color="silver", linewidth=0.8, label="a step")
        axes.plot(result["rates"], smooth, color=BLUE, label="smoothed")
        axes.axvline(rate, color=ORANGE, linestyle=":", label=f"suggested, {rate:.1g}")
        axes.set(title="Learning-rate finder", xlabel="learning rate", ylabel="training loss")
        axes.set(xscale="log", ylim=(0, 1.5 * smooth[0]))
        axes.xaxis.set_major_formatter("{x:g}")  # the usual one writes TeX, which is switched off
        axes.xaxis.set_minor_formatter("")
        axes.legend(frameon=False)
