"""Digests of what training computes, by which a resume notices an edit.

They are taken from lowered programs, and so ignore comments, names and the kind of device. The
digest of the real training step sees every edit to it. Those of its parts say where the edit is.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from imgcls_jax import layers, samplers
from imgcls_jax.inference.graph import without_debugging
from imgcls_jax.run_folder.checkpoints import to_host
from imgcls_jax.runtime import compiling, devices, files
from imgcls_jax.training.forward import apply_model
from imgcls_jax.training.optimizer_update import call_update
from imgcls_jax.training.state import TrainState
from imgcls_jax.training.trainer import Trainer

STEP_VERSION = "1"  # a release raises it if its own step lowers to another program than the last's
SAMPLED_EPOCHS = 50  # whose order stands for the sampler
PARTS = {  # by the name of their setting. The whole step comes last, as the least exact cause.
    "model": "model",
    "augment": "augmentation",
    "loss": "loss",
    "metrics": "metrics",
    "schedule": "schedule",
    "optimizer": "optimizer",
    "sampler": "sampler",
    "validation_metrics": "validation metrics",
    "objective": "training step",
}

_NAME = r'@(?:"[^"]*"|[\w.$-]+)'


def fingerprint(
    trainer: Trainer, state: TrainState, metrics_digest: str, *, as_in_format_2: bool = False
) -> dict[str, str]:
    """Digests by part. They can be compared only where "libraries" and "method" are the same.

    That of the training step also depends on "step version".
    """
    digest = partial(_digest_of, as_in_format_2)
    experiment, key = trainer.experiment, jax.eval_shape(jax.random.key, 0)
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
    batch = trainer.abstract_batch()
    pair = batch.labels, batch.labels

    def model(state: TrainState, images: Array, key: Array) -> Any:
        def apply(params: Any) -> Any:
            variables = state.replace(params=params).variables
            logits, changed = apply_model(trainer.model, variables, images, key, "float32")
            return logits, {name: changed[name] for name in state.buffers}

        logits, backward, buffers = jax.vjp(apply, state.params, has_aux=True)
        return backward(logits), buffers

    def optimizer(state: TrainState, loss: Array) -> Any:
        arguments = state.params, state.optimizer_state, state.params
        return call_update(trainer.optimizer, arguments, value=loss, grad_fn=lambda x, *_: x)

    def loss(logits: Array, labels: Array) -> Any:
        return jax.value_and_grad(lambda logits: trainer.loss(logits, labels).sum())(logits)

    # These two settings are compared by value, and what they do depends on the device.
    anywhere = replace(trainer, experiment=replace(experiment, precision="float32", accumulate=1))
    return {
        "libraries": ", ".join(f"{name} {version(name)}" for name in ("jax", "flax", "optax")),
        "method": "with constants, without names",
        "step version": STEP_VERSION,
        "model": digest(model, state, batch.images, key),
        "augmentation": digest(experiment.augment or (lambda key, batch: batch), key, batch),
        "loss": digest(loss, *pair),
        "metrics": digest(lambda *pair: [f(*pair) for f in experiment.metrics.values()], *pair),
        "schedule": digest(trainer.schedule, state.step),
        "optimizer": digest(optimizer, state, np.float32(0)),
        "sampler": _digest_of_sampler(trainer),
        "validation metrics": metrics_digest,
        "training step": digest(anywhere.make_step(), state, batch),
    }


def _digest_of(as_in_format_2: bool, function: Callable[..., Any], *arguments: Any) -> str:
    def part(*arguments: Any) -> Any:  # hides the function's own name, and its results'
        return jax.tree.leaves(function(*arguments))

    cpu_route = devices.compile_for(replace(devices.target(), accelerator=False))
    with (
        cpu_route,
        compiling.unedited(),
        layers.plain(),
        without_debugging(),
        jax.disable_jit(False),
    ):
        lowered = jax.jit(part).trace(*arguments).lower(lowering_platforms=("cpu",))
    if as_in_format_2:
        return files.digest_of(lowered.as_text().encode())
    module: Any = lowered.compiler_ir()  # `as_text` would leave out large constants
    text = module.operation.get_asm(enable_debug_info=False)
    # Inner functions have the names of the user's own, and are numbered in their place.
    numbers = {name: i for i, name in enumerate(re.findall(rf"func\.func \w+ ({_NAME})", text))}
    text = re.sub(_NAME, lambda x: str(numbers.get(x[0], x[0])), text)
    # JAX keeps constants of over 1,024 bytes out of the program.
    constants = [to_host(array).tobytes() for array in lowered._lowering.const_args]  # type: ignore[attr-defined]
    return files.digest_of(b"".join([text.encode(), *constants]))


def _digest_of_sampler(trainer: Trainer) -> str:
    """A sampler runs on the host, so it is known by what it gives."""
    if trainer.experiment.sampler is samplers.shuffled:
        return ""
    epochs = np.unique(np.linspace(0, trainer.experiment.epochs - 1, SAMPLED_EPOCHS).astype(int))
    digests = (files.digest_of(trainer.order(epoch).tobytes()) for epoch in epochs.tolist())
    return files.digest_of("".join(digests).encode())
