"""Predictions for any number of images, in constant memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from scipy.special import softmax

from imgcls_jax.data.decode import BANDS, FRAMES, FULL_RANGE, Decoded, decode_all, note_frames
from imgcls_jax.data.loading import open_source
from imgcls_jax.data.source import Example, Problem, Source, refuse_or_skip, set_aside
from imgcls_jax.errors import UserError
from imgcls_jax.evaluation.tta import tta_logits
from imgcls_jax.inference.batches import compute_logits, inference_batch_size
from imgcls_jax.options import TTA, ReadOptions
from imgcls_jax.run_folder.run import Run, decoding_of


@dataclass(frozen=True)
class Prediction:
    """An image's path or id, with its likeliest classes first, and their probabilities."""

    id: str
    labels: tuple[str, ...]
    confidences: tuple[float, ...]


def predict(
    run: Run,
    *paths: str | Path,
    top_k: int = 1,
    tta: TTA = "off",
    reading: ReadOptions | None = None,
) -> Iterator[Prediction]:
    """Classify images, read and resized as the run's own were.

    Args:
        run: From `run` or `open_run`.
        paths: Images, folders, TFRecords or any other data.
        top_k: How many classes to give for each image.
        tta: The test-time augmentation.
        reading: How to read the data. None: as the run read its own.

    Returns:
        An iterator with `id`, `labels` and `confidences` for each image, in order.

    Raises:
        UserError: For all bad inputs together, after the good ones, unless `reading.skip_bad`.
    """
    if not 1 <= top_k <= len(run.class_names):
        raise UserError(f"--top-k must be from 1 to {len(run.class_names)}, not {top_k}.")
    reading = replace(run.reading_with(reading), split_key="none", group_key=None)
    sources = [_open(path, reading, is_alone=len(paths) == 1) for path in paths]
    return _predict(run, sources, top_k, tta, reading.skip_bad)


def _open(path: str | Path, reading: ReadOptions, is_alone: bool) -> Source:
    """A shell's * also names notes.txt, which should not hold up the images beside it."""
    try:
        return open_source(path, reading, alone=True)
    except UserError as error:
        if is_alone or not Path(path).is_file():
            raise
        problem = Problem(str(path), f"is no image, and no list of images. {error}")
        return Source([], lambda: iter([problem]))


def _predict(
    run: Run, sources: list[Source], top_k: int, tta: TTA, skip_bad: bool
) -> Iterator[Prediction]:
    problems: list[Problem] = []
    images = set_aside(_decoded(run, sources), problems)
    batch_size, count, with_frames = inference_batch_size(run.image_shape), 0, 0
    while batch := list(islice(images, batch_size)):
        pixels = np.stack([item.pixels for item in batch])
        # A short last batch is padded to the size that has already been compiled.
        size = batch_size if count else None
        logits = compute_logits(partial(tta_logits, run.classify, tta), pixels, size)
        yield from _rank(run, batch, softmax(logits.astype(float), 1), top_k)
        count += len(batch)
        with_frames += sum(item.remark == FRAMES for item in batch)
    note_frames(with_frames)
    refuse_or_skip(problems, skip_bad)
    if not count:
        raise UserError("Found no images to classify. Check the paths.")


def _decoded(run: Run, sources: list[Source]) -> Iterator[Decoded | Problem]:
    bits, has_alpha = decoding_of(run.config)
    for item in decode_all(_with_full_paths(sources), run.image_shape, bits or FULL_RANGE):
        is_misread = isinstance(item, Decoded) and item.remark == BANDS and not has_alpha
        yield Problem(item.example.id, BANDS) if is_misread else item  # type: ignore[union-attr]


def _with_full_paths(sources: Iterable[Source]) -> Iterator[Example | Problem]:
    """Two folders may each have a 1.jpg."""
    for source in sources:
        for item in source.read():
            if isinstance(item, Example) and isinstance(item.image, Path):
                item = item._replace(id=item.image.as_posix())
            yield item


def _rank(
    run: Run, batch: list[Decoded], probabilities: np.ndarray, top_k: int
) -> Iterator[Prediction]:
    names = run.class_names
    for item, row in zip(batch, probabilities, strict=True):
        likeliest = np.argsort(-row, kind="stable")[:top_k]
        labels = tuple(names[place] for place in likeliest)
        yield Prediction(item.example.id, labels, tuple(row[likeliest].tolist()))
