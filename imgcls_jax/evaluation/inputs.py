"""Any number of new images, read and resized as a run's own were, in constant memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from imgcls_jax.data.decode import BANDS, FRAMES, FULL_RANGE, Decoded, decode_all, note_frames
from imgcls_jax.data.loading import open_source
from imgcls_jax.data.source import Example, Problem, Source, refuse_or_skip, say_how, set_aside
from imgcls_jax.errors import UserError
from imgcls_jax.inference.batches import Classify, inference_batch_size, padded_batches
from imgcls_jax.options import ReadOptions
from imgcls_jax.run_folder.reading import decoding_of
from imgcls_jax.run_folder.run import Run

Output = tuple[str, np.ndarray, np.ndarray]  # an image's id, its pixels, and what was computed


def outputs_for(
    run: Run, function: Classify, paths: Sequence[str | Path], reading: ReadOptions | None
) -> Iterator[Output]:
    """A bad path is refused at once. Bad images are refused together, after the good ones."""
    reading = replace(run.reading_with(reading), split_key="none", group_key=None)
    sources = [_open(path, reading, is_alone=len(paths) == 1) for path in paths]
    for path, source in zip(paths, sources, strict=True):
        say_how(path, source.how())
    return outputs_of(run, function, sources, reading.skip_bad)


def outputs_of(
    run: Run, function: Classify, sources: list[Source], skip_bad: bool = False
) -> Iterator[Output]:
    problems: list[Problem] = []
    images = set_aside(_decoded(run, sources), problems)
    size, count, with_frames = inference_batch_size(run.image_shape), 0, 0
    waiting: Iterable[Output] = ()
    while batch := list(islice(images, size)):
        joined = bytearray().join(item.pixels for item in batch)
        pixels = np.frombuffer(joined, np.uint8).reshape(-1, *run.image_shape)
        # A short last batch is padded to the size that has already been compiled.
        (padded,) = padded_batches(
            pixels, size if count else inference_batch_size(run.image_shape, len(batch))
        )
        # JAX computes this batch while the one before is handed on, and the next is decoded.
        started = _when_ready(batch, pixels, function(padded))
        yield from waiting
        waiting, count = started, count + len(batch)
        with_frames += sum(item.remark == FRAMES for item in batch)
    yield from waiting
    note_frames(with_frames)
    refuse_or_skip(problems, skip_bad)
    if not count:
        raise UserError("Found no images to classify. Check the paths.")


def _when_ready(batch: list[Decoded], pixels: np.ndarray, rows: Any) -> Iterator[Output]:
    yield from zip((item.example.id for item in batch), pixels, np.asarray(rows), strict=False)


def _open(path: str | Path, reading: ReadOptions, is_alone: bool) -> Source:
    """A shell's * also names notes.txt, which should not hold up the images beside it."""
    try:
        return open_source(path, reading, alone=True)
    except UserError as error:
        if is_alone or not Path(path).is_file():
            raise
        problem = Problem(str(path), f"is no image, and no list of images. {error}")
        return Source([], lambda: iter([problem]))


def _decoded(run: Run, sources: list[Source]) -> Iterator[Decoded | Problem]:
    bits, has_alpha = decoding_of(run.config)
    examples = _with_full_paths(sources)
    for item in decode_all(examples, run.image_shape, bits or FULL_RANGE, run.fit):
        is_misread = isinstance(item, Decoded) and item.remark == BANDS and not has_alpha
        yield Problem(item.example.id, BANDS) if is_misread else item  # type: ignore[union-attr]


def _with_full_paths(sources: Iterable[Source]) -> Iterator[Example | Problem]:
    """Two folders may each have a 1.jpg."""
    for source in sources:
        for item in source.read():
            if isinstance(item, Example) and isinstance(item.image, Path):
                item = item._replace(id=source.name_of(item.image))
            yield item
