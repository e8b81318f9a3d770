"""Logits for any number of images, in batches of one size."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, UInt8

from imgcls_jax.data.dataset import Dataset, Images, reader
from imgcls_jax.runtime import cluster, devices

BYTES_PER_PIXEL = 4096  # a generous guess at a network's activations
LOGITS_PER_PIECE = 2**21

Logits = Float[np.ndarray, "n classes"]
Classify = Callable[[UInt8[np.ndarray, "n h w c"]], Any]
Keep = Callable[[Logits, slice], np.ndarray]  # some logits, and which images they are of
Judge = Callable[[Logits, np.ndarray], np.ndarray]  # some logits, and their labels


def inference_batch_size(image_shape: tuple[int, ...], count: float = math.inf) -> int:
    """A power of two that suits the device, and is no larger than `count` images need."""
    target = devices.target()
    if target.accelerator:  # enough to fill it, and to leave most of its memory free
        pixels, most = min(2**22, (target.memory or 2**30) // BYTES_PER_PIXEL), 512
    else:  # few enough for the activations to stay in cache
        pixels, most = 2**16, 256
    fitting = max(4, 2 ** int(math.log2(pixels / (image_shape[0] * image_shape[1]))))
    return 2 ** math.ceil(math.log2(min(fitting, most, count)))


def padded_batches(images: Images, size: int) -> Iterator[UInt8[np.ndarray, "size h w c"]]:
    """The last is filled up, so that all have one shape and compile once."""
    read = reader(images)
    for start in range(0, len(images), size):
        batch = read(slice(start, start + size))
        yield batch if len(batch) == size else np.resize(batch, (size, *batch.shape[1:]))


def classify_batches(
    classify: Classify, batches: Iterable[Any], count: int, keep: Keep = lambda logits, _: logits
) -> np.ndarray:
    """What `keep` makes of the first `count` rows of logits, which it gets in pieces.

    With thousands of classes, all the logits would not fit in memory. Within a piece, no batch
    waits for the results of the one before.
    """
    kept, waiting, start = [], [], 0
    for logits in map(classify, batches):
        waiting.append(logits)
        rows = len(logits) * len(waiting)
        if logits.size * len(waiting) >= LOGITS_PER_PIECE or start + rows >= count:
            piece = np.concatenate(jax.device_get(waiting))[: count - start]
            kept.append(keep(piece, slice(start, start + len(piece))))
            waiting, start = [], start + rows
    return np.concatenate(kept)


def compute_logits(classify: Classify, images: Images, batch_size: int | None = None) -> Logits:
    """Classify in batches of one size, which suits the device unless it is given."""
    size = batch_size or inference_batch_size(reader(images)(slice(0)).shape[1:], len(images))
    return classify_batches(classify, padded_batches(images, size), len(images))


def map_logits(
    classify: Classify, dataset: Dataset, judge: Judge, *, together: bool = False
) -> np.ndarray:
    """A row from `judge` for each image. `together`: all processes call this and share it."""
    share = dataset.select(cluster.process_shard(len(dataset))) if together else dataset
    batches = padded_batches(share, inference_batch_size(share.image_shape, len(share)))
    rows = classify_batches(classify, batches, len(share), lambda x, at: judge(x, share.labels[at]))
    return cluster.gather_shards(rows, len(dataset)) if together else rows
