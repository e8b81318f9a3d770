"""Draw docs/images/results.png from the first table in docs/results.md."""

import re
from pathlib import Path

from matplotlib.ticker import EngFormatter

from imgcls_jax.reports.drawing import BLUE, GREEN, ORANGE, RED, figure

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {
    "CIFAR-10": BLUE,
    "CIFAR-100": "grey",
    "MNIST": RED,
    "Fashion-MNIST": ORANGE,
    "Photographs": GREEN,
}
LEFT, RIGHT, ABOVE, BELOW = ("right", -5, -2), ("left", 5, -2), ("center", 0, 5), ("center", 0, -10)
LABELS = {  # those that would run into a neighbour on the right
    ("Fashion-MNIST", "fashion_cnn", "Seconds"): ABOVE,
    ("Fashion-MNIST", "fashion_small_cnn", "Parameters"): ("left", 3, -9),
    ("Fashion-MNIST", "fashion_dnn", "Parameters"): LEFT,
    ("Fashion-MNIST", "cifar10_tiny", "Seconds"): ABOVE,
    ("Fashion-MNIST", "fashion_tiny", "Parameters"): ABOVE,
    ("Fashion-MNIST", "fashion_tiny", "Seconds"): ("left", 5, 1),
    ("CIFAR-10", "cifar10_fast", "Seconds"): ("left", 5, -5),
    ("CIFAR-10", "cifar10_quick", "Parameters"): LEFT,
    ("CIFAR-10", "cifar10_resnet", "Parameters"): ABOVE,
    ("CIFAR-10", "cifar10_resnet", "Seconds"): ABOVE,
    ("CIFAR-10", "cifar10_tiny", "Parameters"): BELOW,
    ("MNIST", "mnist_mlp", "Parameters"): ABOVE,
    ("MNIST", "mnist_mlp", "Seconds"): ABOVE,
    ("Photographs", "imgcls train", "Parameters"): LEFT,
    ("Photographs", "photos_finetune", "Seconds"): LEFT,
    ("Photographs", "landmark_cnn", "Parameters"): LEFT,
    ("Photographs", "landmark_cnn", "Seconds"): LEFT,
}


def read_rows() -> list[dict[str, str]]:
    lines = re.findall(r"(?:^\|.*\n)+", (DOCS / "results.md").read_text(), re.M)[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def first_number(cell: str) -> float:
    return float(re.findall(r"[\d.]+", cell.replace(",", ""))[0])


def plot(rows: list[dict[str, str]]) -> None:
    with figure(DOCS / "images/results.png", 11, 4.6) as drawing:
        panels = drawing.subplots(1, 2, sharey=True)
        for axes, column in zip(panels, ("Parameters", "Seconds"), strict=True):
            for data, colour in COLOURS.items():
                chosen = [row for row in rows if row["Data"] == data and row[column]]
                x, y = ([first_number(row[key]) for row in chosen] for key in (column, "Accuracy"))
                axes.scatter(x, y, color=colour, label=data)
                for row, *point in zip(chosen, x, y, strict=True):
                    name = re.findall(r"imgcls train|\w+", row["Script and flags"])[0]
                    side, *offset = LABELS.get((data, name, column), RIGHT)
                    axes.annotate(name, point, offset, textcoords="offset points", size=7, ha=side)
            axes.set(xscale="log", xlabel=column.lower())
            axes.xaxis.set_major_formatter(EngFormatter())
            axes.margins(x=0.22)
        panels[0].set(title="Accuracy against size", ylabel="test accuracy, %")
        panels[1].set(title="Accuracy against time, on two Zen 3 cores")
        panels[0].legend(loc="center left", frameon=False)


if __name__ == "__main__":
    plot(read_rows())
