"""Draw docs/images/results.png from the first table in docs/results.md."""

import re
from pathlib import Path

from imgcls_jax.reports.drawing import BLUE, GREEN, ORANGE, RED, figure

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {
    "CIFAR-10": BLUE,
    "CIFAR-100": "grey",
    "MNIST": RED,
    "Fashion-MNIST": ORANGE,
    "Photographs": GREEN,
}
ON_THE_LEFT = {  # labels that would run into a neighbour
    ("Fashion-MNIST", "fashion_small_cnn"),
    ("Fashion-MNIST", "fashion_dnn"),
    ("Fashion-MNIST", "cifar10_tiny"),
    ("MNIST", "mnist_mlp"),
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
                    name = re.findall(r"\w+", row["Script and flags"])[0]
                    side, offset = ("right", -5) if (data, name) in ON_THE_LEFT else ("left", 5)
                    axes.annotate(
                        name, point, (offset, -2), textcoords="offset points", size=7, ha=side
                    )
            axes.set(xscale="log", xlabel=column.lower())
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.margins(x=0.22)
        panels[0].set(title="Accuracy against size", ylabel="test accuracy, %")
        panels[1].set(title="Accuracy against time, on two Zen 3 cores")
        panels[0].legend(loc="center left", frameon=False)


if __name__ == "__main__":
    plot(read_rows())
