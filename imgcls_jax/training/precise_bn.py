"""Precise BN (Wu and Johnson, 2021): BatchNorm statistics for the weights as they are now.

Running averages describe weights of the past, and after a short run mostly their starting values.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from imgcls_jax import samplers
from imgcls_jax.data.batch import make_batch, rescale
from imgcls_jax.runtime import cluster, compiling
from imgcls_jax.training.forward import apply_model
from imgcls_jax.training.loader import cache_on_device, read_sharded
from imgcls_jax.training.trainer import Trainer

IMAGES = 1024


def make_precise_bn(
    trainer: Trainer, room: Callable[[], int]
) -> Callable[[dict[str, Any], int], dict[str, Any]]:
    """`(variables, epoch) -> variables`, with statistics averaged over augmented images.

    The weights have learned to work with the statistics of augmented images. Those of plain images
    differ, such as by a crop's black border, and cost a ResNet-20 several points of accuracy.

    The images are a random part of those that the epoch trained on. Without a sampler they are the
    same in every epoch, and stay on the devices if they fit in `room()` bytes.
    """
    experiment, count = trainer.experiment, math.ceil(IMAGES / trainer.batch_size)
    add_batch, sharding = make_averaging_step(trainer), cluster.sharding(None, "batch")
    micro_batches = jax.jit(partial(_micro_batches, trainer))

    def read(order: np.ndarray) -> Iterator[Array]:
        return (read_sharded(trainer.read, indices[None], sharding) for indices in order)

    first = trainer.order(0)[:count]
    cached = cache_on_device(lambda: read(first), first.size * math.prod(trainer.image_shape), room)

    def batches(epoch: int) -> Iterator[Array]:
        if experiment.sampler is samplers.shuffled:
            order, images = first, cached()
        else:
            mixed = np.random.default_rng(epoch).permutation(trainer.order(epoch).ravel())
            order = mixed.reshape(-1, trainer.batch_size)[:count]
            images = read(order)
        for number, (indices, pixels) in enumerate(zip(order, images, strict=True)):
            yield from micro_batches(pixels, trainer.labels[indices], indices, epoch, number)

    def recompute(variables: dict[str, Any], epoch: int) -> dict[str, Any]:
        if (means := variables.get("batch_stats")) is None:
            return variables
        for number, images in enumerate(batches(epoch)):
            means = add_batch(means, variables, images, number)
        return variables | {"batch_stats": means}

    return recompute


def _micro_batches(
    trainer: Trainer, images: Array, labels: Array, indices: Array, epoch: int, number: int
) -> list[Array]:
    """One batch's pixels, augmented as a whole and then divided, as in the training step."""
    pixels = cluster.shard_batch(images[0, : trainer.batch_size])
    batch = make_batch(pixels, labels, trainer.num_classes)
    batch = batch.replace(indices=indices, epoch=jnp.int32(epoch))
    if augment := trainer.experiment.augment:
        batch = augment(jax.random.key(number), batch)
    parts = trainer.experiment.accumulate
    return [batch.images[part::parts] for part in range(parts)]


def make_averaging_step(trainer: Trainer) -> Any:
    """A compiled `(means, variables, images, number)`, which adds one batch to the means."""
    experiment = trainer.experiment

    def add(means: Any, variables: dict[str, Any], images: Array, number: int) -> Any:
        pixels = rescale(cluster.shard_batch(images), experiment.pixel_range)
        key = jax.random.key(number)
        with nn.intercept_methods(_without_momentum):
            _, updated = apply_model(trainer.model, variables, pixels, key, experiment.precision)
        # A running mean, in which the first batch replaces what was there.
        return jax.tree.map(
            lambda mean, x: jnp.where(number, mean + (x - mean) / (number + 1), x).astype(x.dtype),
            means,
            updated["batch_stats"],
        )

    return compiling.jit(add, experiment.precision, out_shardings=cluster.sharding())


def _without_momentum(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
    """Have each BatchNorm store this batch's statistics as they are.

    linen has no way to pass a momentum to layers that a model builds inside itself, and its modules
    are frozen. A bound module lives for this one `apply`, so the user's model is not changed.
    """
    if isinstance(context.module, nn.BatchNorm):
        object.__setattr__(context.module, "momentum", 0.0)
    return method(*args, **kwargs)
