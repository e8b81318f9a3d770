"""BatchNorm statistics measured for the weights as they are now.

Running averages describe weights of the past, and after a short run mostly their starting values.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from imgcls_jax.batch import make_batch, rescale
from imgcls_jax.layers import device
from imgcls_jax.training.loop import Resident, Trainer

IMAGES = 1024


def make_calibration(trainer: Trainer) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """`variables -> variables`, with statistics averaged over unaugmented training batches."""
    experiment = trainer.experiment
    batches = trainer.order(0)[: -(-IMAGES // trainer.batch_size)]

    def measure(variables: dict[str, Any], data: Resident, batches: Array) -> Any:
        def statistics(indices: Array) -> Any:
            batch = make_batch(data[0][indices], data[1][indices], trainer.num_classes)
            with nn.intercept_methods(_without_momentum):
                _, updated = device.apply_in_precision(
                    experiment.precision,
                    trainer.model,
                    variables,
                    rescale(batch.images, experiment.pixel_range),
                    train=True,
                    rngs={"params": jax.random.key(indices[0])},
                    mutable=nn.DenyList("params"),
                )
            return updated["batch_stats"]

        each = jax.lax.map(statistics, batches)
        return jax.tree.map(lambda values: jnp.mean(values, 0).astype(values.dtype), each)

    compiled = jax.jit(measure, compiler_options=device.compiler_options())

    def calibrate(variables: dict[str, Any]) -> dict[str, Any]:
        if "batch_stats" not in variables:
            return variables
        return variables | {"batch_stats": compiled(variables, trainer.data, batches)}

    return calibrate


def _without_momentum(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
    if isinstance(context.module, nn.BatchNorm):
        # A bound module lives for this one `apply`, so the user's model is not changed.
        object.__setattr__(context.module, "momentum", 0.0)
    return method(*args, **kwargs)
