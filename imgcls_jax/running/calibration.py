"""BatchNorm statistics measured for the weights as they are now.

Running averages describe weights of the past, and after a short run mostly their starting values.
"""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from imgcls_jax import cluster
from imgcls_jax.batch import rescale
from imgcls_jax.runtime import devices
from imgcls_jax.training.loader import kept_on_device, read_sharded
from imgcls_jax.training.routes import apply_in_precision
from imgcls_jax.training.trainer import Trainer

IMAGES = 1024


def make_calibration(
    trainer: Trainer, room: Callable[[], int]
) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """`variables -> variables`, with statistics averaged over unaugmented training batches.

    The batches stay on the devices if they fit in `room()` bytes.
    """
    size = trainer.batch_size // trainer.experiment.accumulate
    chosen = trainer.order(0).reshape(-1, 1, size)[: math.ceil(IMAGES / size)]
    add_batch, sharding = make_averaging_step(trainer), cluster.sharding(None, "batch")
    batches = kept_on_device(
        lambda: (read_sharded(trainer.read, indices, sharding) for indices in chosen),
        chosen.size * math.prod(trainer.image_shape),
        room,
    )

    def calibrate(variables: dict[str, Any]) -> dict[str, Any]:
        if (means := variables.get("batch_stats")) is None:
            return variables
        for number, images in enumerate(batches()):
            means = add_batch(means, variables, images, number)
        return variables | {"batch_stats": means}

    return calibrate


def make_averaging_step(trainer: Trainer) -> Any:
    """A compiled `(means, variables, images, number)`, which adds one batch to the means."""
    experiment = trainer.experiment
    size = trainer.batch_size // experiment.accumulate

    def add(means: Any, variables: dict[str, Any], images: Array, number: int) -> Any:
        pixels = cluster.share_out(images[0, :size]) / 255
        with nn.intercept_methods(_without_momentum):
            _, updated = apply_in_precision(
                experiment.precision,
                trainer.model,
                variables,
                rescale(pixels, experiment.pixel_range),
                train=True,
                rngs={"params": jax.random.key(number)},
                mutable=nn.DenyList("params"),
            )
        # A running mean, in which the first batch replaces what was there.
        return jax.tree.map(
            lambda mean, x: jnp.where(number, mean + (x - mean) / (number + 1), x).astype(x.dtype),
            means,
            updated["batch_stats"],
        )

    options = devices.compiler_options()
    return jax.jit(add, out_shardings=cluster.sharding(), compiler_options=options)


def _without_momentum(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
    if isinstance(context.module, nn.BatchNorm):
        # A bound module lives for this one `apply`, so the user's model is not changed.
        object.__setattr__(context.module, "momentum", 0.0)
    return method(*args, **kwargs)
