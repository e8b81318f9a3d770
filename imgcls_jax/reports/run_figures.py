"""Figures of a run."""

import math
from pathlib import Path

import jax
import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator, PercentFormatter
from rich.cells import cell_len
from scipy.special import softmax

from imgcls_jax import metrics
from imgcls_jax.data.batch import Augmentation, make_batch
from imgcls_jax.data.dataset import Dataset
from imgcls_jax.evaluation.evaluate import Evaluation
from imgcls_jax.evaluation.outcome import Outcome
from imgcls_jax.inference.batches import compute_logits, inference_batch_size
from imgcls_jax.reports.drawing import (
    BLUE,
    CAPTION_WIDTH,
    GREEN,
    ORANGE,
    RED,
    class_bars,
    class_labels,
    drawable,
    figure,
    image_grid,
    pick,
    show_image,
)

MOST_CONFUSION_CLASSES = 100
MOST_CURVES = 12


def curves(path: Path, history: list[dict[str, float]], best_epoch: int) -> None:
    """The loss and the accuracy, and then each of the experiment's own metrics and loss terms."""
    epochs, marker = [row["epoch"] for row in history], "o" if len(history) <= 30 else ""
    logged = (x.partition("_")[2] for x in history[-1] if x.startswith(("train_", "validation_")))
    names = list(dict.fromkeys(["loss", "accuracy", *logged]))[:MOST_CURVES]
    rows = math.ceil(len(names) / 2)
    with figure(path, 9, 3.4 * rows, titles := drawable(names)) as drawing:
        for place, (name, title) in enumerate(zip(names, titles, strict=True), start=1):
            axes = drawing.add_subplot(rows, 2, place)
            for part, colour in (("train", BLUE), ("validation", ORANGE)):
                if (column := f"{part}_{name}") in history[-1]:
                    values = [row.get(column, math.nan) for row in history]
                    axes.plot(epochs, values, marker=marker, ms=3, color=colour, label=part)
            axes.axvline(best_epoch, color="grey", linestyle=":", label="epoch scored")
            axes.set(title=title.capitalize() if place <= 2 else title, xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            if name == "accuracy":
                axes.yaxis.set_major_formatter(PercentFormatter(1))
                axes.legend(frameon=False)


def class_accuracy(path: Path, outcome: Outcome) -> None:
    pairs = zip(class_labels(outcome.dataset.class_names), outcome.by_class(), strict=True)
    names, accuracies = zip(
        *((x, row["accuracy"]) for x, row in pairs if row["images"]), strict=True
    )
    class_bars(path, "Test accuracy by class", names, np.array(accuracies), "{:.1%}")


def confusion(path: Path, outcome: Outcome) -> None:
    labels, predictions = outcome.dataset.labels, outcome.predictions
    total = len(outcome.dataset.class_names)
    mistakes = np.bincount(labels[labels != predictions], minlength=total)
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:MOST_CONFUSION_CLASSES])
    counts = np.array(
        [np.bincount(predictions[labels == i], minlength=total)[shown] for i in shown]
    )
    shares = counts / np.bincount(labels, minlength=total)[shown, None].clip(1)
    names = np.array(class_labels(outcome.dataset.class_names), object)[shown].tolist()
    few = len(shown) <= 20
    side = 2.8 + 0.08 * max(map(cell_len, names)) + len(shown) * (0.3 if few else 0.09)
    with figure(path, side + 0.8, side, names) as drawing:
        axes = drawing.subplots()
        colours = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1))
        drawing.colorbar(colours, shrink=0.6, format=PercentFormatter(1), label="of the true class")
        size = 9 if few else 6.5
        axes.set_xticks(range(len(shown)), names, rotation=90, fontsize=size)
        axes.set_yticks(range(len(shown)), names, fontsize=size)
        which = f": the {len(shown)} classes with most mistakes" if len(shown) < total else ""
        axes.set(title=f"Confusion on test images{which}", xlabel="predicted", ylabel="true")
        for row, column in np.argwhere(counts).tolist() if few else ():
            ink = "white" if shares[row, column] > 0.35 else "black"
            text = str(counts[row, column])
            axes.text(column, row, text, ha="center", va="center", color=ink, fontsize=7.5)


def reliability(path: Path, outcome: Outcome) -> None:
    """A reliability diagram. A calibrated model's points lie on the diagonal."""
    counts, expected, right = metrics.calibration_bins(outcome.confidences, outcome.is_right)
    used, edges = counts > 0, np.linspace(0, 1, len(counts) + 1)
    with figure(path, 9, 3.6) as drawing:
        axes, histogram = drawing.subplots(1, 2, sharex=True)
        axes.plot((0, 1), (0, 1), color="grey", linestyle=":", label="perfectly calibrated")
        points = expected[used] / counts[used], right[used] / counts[used]
        axes.plot(*points, marker="o", ms=4, color=BLUE, label="this model")
        title = f"Reliability diagram: ECE {outcome.ece:.1%}"
        axes.set(title=title, xlabel="confidence", ylabel="accuracy")
        axes.legend(frameon=False)
        histogram.stairs(counts, edges, fill=True, color=BLUE)
        histogram.set(title="Test images in each bin", xlabel="confidence")
        histogram.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))


def predictions(path: Path, outcome: Outcome) -> None:
    title = "Test images at random: right in green, wrong in red"
    _prediction_grid(path, title, outcome, pick(32, len(outcome.dataset)))


def highest_loss(path: Path, outcome: Outcome, chosen: np.ndarray) -> None:
    _prediction_grid(path, "Test images with the highest loss", outcome, chosen)


def probabilities(path: Path, outcome: Evaluation) -> None:
    (index,) = chosen = pick(1, len(outcome.dataset))
    # The batch size that scoring has already compiled.
    size = inference_batch_size(outcome.dataset.image_shape, len(outcome.dataset))
    values = softmax(compute_logits(outcome.classify, outcome.dataset.images(chosen), size)[0])
    likeliest = np.argsort(-values)[:10]
    names, label = class_labels(outcome.dataset.class_names), outcome.dataset.labels[index]
    with figure(path, 8, 2.8, names) as drawing:
        picture, axes = drawing.subplots(1, 2, width_ratios=(1, 1.5))
        show_image(picture, outcome.dataset.images(chosen)[0])
        picture.set_title(names[label])
        picture.set_axis_off()
        colours = [GREEN if place == label else "grey" for place in likeliest]
        ticks = [names[place] for place in likeliest]
        bars = axes.barh(range(len(ticks)), values[likeliest], tick_label=ticks, color=colours)
        axes.bar_label(bars, fmt="{:.1%}", padding=3, fontsize=8)
        axes.set(title="Class probabilities for one test image", xlim=(0, 1.2), xticks=[])
        axes.spines["bottom"].set_visible(False)
        axes.invert_yaxis()


def augmented_samples(path: Path, train: Dataset, augment: Augmentation) -> None:
    chosen = pick(4, len(train))  # the others are partners, should the augmentation mix images
    batch = make_batch(train.images(chosen), train.labels[chosen], len(train.class_names))
    view = jax.jit(lambda i: augment(jax.random.key(i), batch.replace(epoch=i)).images[0])
    views = [np.asarray(view(epoch)) for epoch in range(6)]
    captions = ["original", *(f"augmented {number}" for number in range(1, 7))]
    images = [np.asarray(batch.images[0]), *views]
    image_grid(path, "One training image, augmented", [x.clip(0, 1) for x in images], captions)


def _prediction_grid(path: Path, title: str, outcome: Outcome, chosen: np.ndarray) -> None:
    names = class_labels(outcome.dataset.class_names, CAPTION_WIDTH - 4)
    captions, colours = [], []
    for index in chosen:
        predicted, true = outcome.predictions[index], outcome.dataset.labels[index]
        truth = "" if predicted == true else f"is {names[true]}"
        captions.append(f"{names[predicted]} {outcome.confidences[index]:.0%}\n{truth}")
        colours.append(RED if truth else GREEN)
    image_grid(path, title, outcome.dataset.images(chosen), captions, colours)
