"""Logits for any number of images, in batches of one size."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, UInt8

from imgcls_jax import cluster
from imgcls_jax.data.dataset import Dataset, Images, reader
from imgcls_jax.runtime import devices

BYTES_A_PIXEL = 4096  # a generous guess at a network's activations

Logits = Float[np.ndarray, "n classes"]
Classify = Callable[[UInt8[np.ndarray, "n h w c"]], Any]


def inference_batch_size(image_shape: tuple[int, ...], count: float = math.inf) -> int:
    """A power of two that suits the device, and is no larger than `count` images need."""
    target = devices.target()
    if target.accelerator:  # enough to fill it, and to leave most of its memory free
        pixels, most = min(2**22, (target.memory or 2**30) // BYTES_A_PIXEL), 512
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


def classify_batches(classify: Classify, batches: Iterable[Any], count: int) -> Logits:
    """The first `count` rows of logits. No batch waits for the results of the one before."""
    return np.concatenate(jax.device_get([classify(batch) for batch in batches]))[:count]


def compute_logits(classify: Classify, images: Images, batch_size: int | None = None) -> Logits:
    """Classify in batches of one size, which suits the device unless it is given."""
    size = batch_size or inference_batch_size(reader(images)(slice(0)).shape[1:], len(images))
    return classify_batches(classify, padded_batches(images, size), len(images))


def compute_logits_together(classify: Classify, dataset: Dataset) -> Logits:
    """`compute_logits`, where every process of the job calls this and reads only its share."""
    share = dataset.select(cluster.own_share(len(dataset)))
    return cluster.join_shares(compute_logits(classify, share), len(dataset))
