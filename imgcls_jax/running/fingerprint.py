"""A digest of what each part of the training step computes, so that a resume can name an edit.

It is taken from the lowered program, and so ignores comments, names and the kind of device.
"""

import re
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array

from imgcls_jax import files, layers
from imgcls_jax.store.checkpoints import to_host
from imgcls_jax.store.graph import without_debugging
from imgcls_jax.training.state import TrainState
from imgcls_jax.training.trainer import Trainer

_NAME = r'@(?:"[^"]*"|[\w.$-]+)'
PARTS = {  # by the name of their setting
    "model": "model",
    "augment": "augmentation",
    "loss": "loss",
    "metrics": "metrics",
    "schedule": "schedule",
    "optimizer": "optimizer",
}


def fingerprint(
    trainer: Trainer, state: TrainState, *, as_in_format_2: bool = False
) -> dict[str, str]:
    """Digests by part. They can be compared only where "libraries" and "method" are the same."""
    _digest = partial(_digest_of, as_in_format_2)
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
        "method": "with constants, without names",
        "model": _digest(model, state, batch.images, key),
        "augmentation": _digest(experiment.augment or (lambda key, batch: batch), key, batch),
        "loss": _digest(with_gradient, *pair),
        "metrics": _digest(lambda *pair: [f(*pair) for f in experiment.metrics.values()], *pair),
        "schedule": _digest(trainer.schedule, state.step),
        "optimizer": _digest(optimizer, state, np.float32(0)),
    }


def _digest_of(as_in_format_2: bool, function: Callable[..., Any], *arguments: Any) -> str:
    def part(*arguments: Any) -> Any:  # hides the function's own name, and its results'
        return jax.tree.leaves(function(*arguments))

    with layers.plain(), without_debugging(), jax.disable_jit(False):
        lowered = jax.jit(part).trace(*arguments).lower(lowering_platforms=("cpu",))
    if as_in_format_2:
        return files.digest_of(lowered.as_text().encode())
    module: Any = lowered.compiler_ir()  # `as_text` would leave out large constants
    text = module.operation.get_asm(enable_debug_info=False)
    # Inner functions have the names of the user's own, and are numbered in their place.
    numbers = {name: i for i, name in enumerate(re.findall(rf"func\.func \w+ ({_NAME})", text))}
    text = re.sub(_NAME, lambda x: str(numbers.get(x[0], x[0])), text)
    # From 0.12 on, jax keeps constants of over 1,024 bytes out of the program.
    constants = [to_host(array).tobytes() for array in lowered._lowering.const_args]  # type: ignore[attr-defined]
    return files.digest_of(b"".join([text.encode(), *constants]))
