"""Logits for any number of images, in batches of one size."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from imgcls_jax import cluster
from imgcls_jax.data.dataset import Dataset, Images, reader

Logits = Float[np.ndarray, "n classes"]
Classify = Callable[[UInt8[np.ndarray, "n h w c"]], Any]


def inference_batch_size(image_shape: tuple[int, ...]) -> int:
    """A power of two that keeps a batch near 64K pixels, and so its activations in cache."""
    return 2 ** max(2, min(8, int(math.log2(2**16 / (image_shape[0] * image_shape[1])))))


def compute_logits(classify: Classify, images: Images, batch_size: int | None = None) -> Logits:
    """Classify in batches of one size, padding the last, so that `classify` compiles once."""
    read = reader(images)
    enough = 2 ** math.ceil(math.log2(len(images)))
    size = batch_size or min(enough, inference_batch_size(read(slice(0)).shape[1:]))
    outputs = []
    for start in range(0, len(images), size):
        batch = read(slice(start, start + size))
        outputs.append(classify(np.resize(batch, (size, *batch.shape[1:]))))
    return np.concatenate(outputs)[: len(images)]


def compute_logits_together(classify: Classify, dataset: Dataset) -> Logits:
    """`compute_logits`, where every process of the job calls this and reads only its share."""
    return cluster.map_shares(lambda x: compute_logits(classify, dataset.select(x)), len(dataset))
