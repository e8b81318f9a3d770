"""What all figures share: the style, names that can be drawn, bars and grids of images."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from rich.cells import cell_len, chop_cells

from imgcls_jax.errors import some_of
from imgcls_jax.reports.fonts import DEFAULT_FONT, advice, font_for
from imgcls_jax.runtime import files, terminal
from imgcls_jax.runtime.terminal import printable

BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#007a55", "#c8380a"
LONGEST_KEY = 100  # classes
CAPTION_WIDTH = 18
MOST_BARS = 100


@contextmanager
def figure(
    path: Path, width: float, height: float, names: Sequence[str] = (), layout: Any = "constrained"
) -> Iterator[Figure]:
    """Draw, in fonts that cover `names`, and save. Sizes are inches."""
    fonts = {font_for(letter) for name in names for letter in name} - {None, DEFAULT_FONT}
    style: Any = {
        "font.family": [DEFAULT_FONT, *sorted(filter(None, fonts))],
        "font.size": 9,
        "text.parse_math": False,  # a $ in a name is a dollar sign
        "text.usetex": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with matplotlib.rc_context(style):
        drawing = Figure(figsize=(width, height), layout=layout)
        yield drawing
        with files.atomic(path, durable=False) as draft:
            drawing.savefig(draft, dpi=100, pil_kwargs={"compress_level": 3})


def drawable(texts: Sequence[str], width: int = 28) -> list[str]:
    """Texts cut to `width`, with a ? for each letter that no installed font has."""
    texts = [_shorten(_one_line(text), width) for text in texts]
    if note := advice(texts):
        _say_once(note)
    return ["".join(x if font_for(x) else "?" for x in text) for text in texts]


def class_labels(class_names: Sequence[str], width: int = 28) -> list[str]:
    """As `drawable`. A name that would not be known again gets its place in the class list."""
    labels = drawable(class_names, width)
    uses, numbered = Counter(labels), _without_a_font(class_names)
    for place, label in enumerate(labels):
        if place in numbered:
            labels[place] = f"class #{place}"
        elif uses[label] > 1:
            labels[place] = _shorten(f"#{place} {label}", width)
    return labels


def class_key(class_names: Sequence[str]) -> str:
    """Which class each number in a figure stands for. Nothing, if every name can be drawn."""
    names = _without_a_font(class_names)
    key = some_of((f"#{place} is {name}" for place, name in names.items()), LONGEST_KEY)
    rest = " Classes are numbered in their order, from 0." * (len(names) > LONGEST_KEY)
    return key and f"In figures, class {key}.{rest}\n{advice(names.values())}".rstrip()


def _without_a_font(class_names: Sequence[str]) -> dict[int, str]:
    names = enumerate(map(_one_line, class_names))
    return {place: name for place, name in names if not all(map(font_for, name))}


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


_say_once = cache(terminal.say)


def image_grid(
    path: Path,
    title: str,
    images: Sequence[np.ndarray] | np.ndarray,
    captions: Sequence[str],
    colours: Sequence[str] | None = None,
    columns: int = 8,
    inches: float = 1.25,
) -> None:
    """On one set of axes: fifty of their own would take a second to lay out."""
    columns = min(columns, len(images))
    rows = math.ceil(len(images) / columns)
    pitch = 0.94 + 0.15 * max(caption.count("\n") + 1 for caption in captions)
    width, height = max(columns, 3.75 / inches), rows * pitch + 0.3
    with figure(path, width * inches, height * inches, [title, *captions], layout=None) as drawing:
        axes = drawing.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        axes.text(width / 2, 0.15, title, ha="center", va="center", fontsize=11)
        for place, (image, caption) in enumerate(zip(images, captions, strict=True)):
            x = (width - columns) / 2 + place % columns + 0.5
            y = 0.3 + place // columns * pitch + 0.44
            half_height, half_width = 0.44 * np.array(image.shape[:2]) / max(image.shape[:2])
            extent = (x - half_width, x + half_width, y + half_height, y - half_height)
            show_image(axes, image, extent=extent, aspect="auto")
            colour = colours[place] if colours else "black"
            axes.text(x, y + 0.47, caption, ha="center", va="top", fontsize=7.5, color=colour)
        axes.set(xlim=(0, width), ylim=(height, 0))


def show_image(axes: Any, image: np.ndarray, **options: Any) -> None:
    shown = image[..., : 3 if image.shape[2] >= 3 else 1]  # a further band is no transparency
    axes.imshow(np.broadcast_to(shown, (*image.shape[:2], 3)), **options)


def _shorten(name: str, width: int) -> str:
    """Cut the middle, as long names tend to differ at their ends."""
    if cell_len(name) <= width:
        return name
    half = (width - 1) // 2
    return f"{chop_cells(name, half)[0]}…{chop_cells(name[::-1], half)[0][::-1]}"


def pick(count: int, among: int) -> np.ndarray:
    """Up to `count` places, the same ones every time."""
    return np.random.default_rng(0).choice(among, min(count, among), replace=False)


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
