"""A digest of what each part of the training step computes, so that a resume can name an edit.

It is taken from the lowered program, and so ignores comments, layout and the kind of device.
"""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array

from imgcls_jax import files, layers
from imgcls_jax.store.graph import without_debugging
from imgcls_jax.training.state import TrainState
from imgcls_jax.training.trainer import Trainer


def fingerprint(trainer: Trainer, state: TrainState) -> dict[str, str]:
    """Digests by part. They can be compared only where "libraries" is the same."""
    experiment, key = trainer.experiment, jax.eval_shape(jax.random.key, 0)
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
    batch = trainer.abstract_batch()

    def model(state: TrainState, images: Array, key: Array) -> Any:
        def apply(params: Any) -> Any:
            variables = state.replace(params=params).variables
            options: Any = {"rngs": {"params": key}, "mutable": list(state.buffers)}
            return trainer.model.apply(variables, images, train=True, **options)

        logits, backward, buffers = jax.vjp(apply, state.params, has_aux=True)
        return backward(logits), buffers

    def optimizer(state: TrainState, loss: Array) -> Any:
        update = optax.with_extra_args_support(trainer.optimizer).update
        return update(state.params, state.optimizer_state, state.params, value=loss)

    def with_gradient(logits: Array, labels: Array) -> Any:
        return jax.value_and_grad(lambda logits: experiment.loss(logits, labels).sum())(logits)

    pair = batch.labels, batch.labels
    return {
        "libraries": ", ".join(f"{name} {version(name)}" for name in ("jax", "flax", "optax")),
        "model": _digest(model, state, batch.images, key),
        "augmentation": _digest(experiment.augment or (lambda key, batch: batch), key, batch),
        "loss": _digest(with_gradient, *pair),
        "metrics": _digest(lambda *pair: [f(*pair) for f in experiment.metrics.values()], *pair),
        "schedule": _digest(trainer.schedule, state.step),
        "optimizer": _digest(optimizer, state, np.float32(0)),
    }


def _digest(function: Callable[..., Any], *arguments: Any) -> str:
    def part(*arguments: Any) -> Any:  # hides the function's own name, and its results'
        return jax.tree.leaves(function(*arguments))

    with layers.plain(), without_debugging(), jax.disable_jit(False):
        program = jax.jit(part).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()
    return files.digest_of(program.encode())
