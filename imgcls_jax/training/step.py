"""One update of the weights."""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from imgcls_jax.batch import Augmentation, Batch, PerExample, rescale
from imgcls_jax.errors import UserError
from imgcls_jax.options import Precision
from imgcls_jax.training.accumulation import in_slices
from imgcls_jax.training.routes import apply_in_precision, summing_in_float32, unrolling
from imgcls_jax.training.state import TrainState

TrainStep = Callable[..., tuple[TrainState, dict[str, Array]]]


def make_train_step(
    model: nn.Module,
    optimizer: optax.GradientTransformation,
    *,
    loss: PerExample = optax.softmax_cross_entropy,
    metrics: Mapping[str, PerExample] | None = None,
    augment: Augmentation | None = None,
    pixel_range: tuple[float, float] = (0, 1),
    precision: Precision = "auto",
    accumulate: int = 1,
) -> TrainStep:
    """A compiled `(state, batch) -> (state, sums)` that reuses the old state's memory.

    `sums` has "loss", "accuracy" and each metric summed over the batch: add them up over any number
    of steps, and divide by "images" once. Its "gradient_norm" costs up to a tenth of a step, and is
    0 after `with_norm=False`. `with_gradients=True` adds "gradients". `accumulate` is the number of
    slices to take the batch in.
    """
    measures = {"loss": loss, "accuracy": _accuracy, **(metrics or {})}
    update = unrolling(optax.with_extra_args_support(optimizer).update)

    def objective(params: Any, state: TrainState, batch: Batch, key: Array) -> tuple[Array, tuple]:
        logits, buffers = apply_in_precision(
            precision,
            model,
            state.replace(params=params).variables,
            rescale(batch.images, pixel_range),
            train=True,
            rngs={"params": key},  # linen draws every stream, "dropout" included, from this one
            mutable=list(state.buffers),
        )
        sums = {}
        for name, measure in measures.items():
            values = measure(logits.astype(jnp.float32), batch.labels)
            if values.shape != batch.weights.shape:
                raise UserError(f"{name} must give a value for each image, not {values.shape}.")
            sums[name] = jnp.sum(values * batch.weights)
        # Over the full batch size, so that an image in a short last batch weighs no more.
        return sums["loss"] / (len(logits) * accumulate), (sums, buffers)

    @summing_in_float32
    def differentiate(state: TrainState, batch: Batch, key: Array) -> tuple[Any, Any, Any]:
        gradients, results = jax.grad(objective, has_aux=True)(state.params, state, batch, key)
        return gradients, *results

    def train_step(
        state: TrainState, batch: Batch, with_norm: bool = True, *, with_gradients: bool = False
    ) -> tuple[TrainState, dict[str, Array]]:
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key_data), state.step)
        augment_key, model_key = jax.random.split(key)
        if augment:
            batch = augment(augment_key, batch)
        gradients, sums, buffers = in_slices(differentiate, accumulate, state, batch, model_key)
        sums["images"] = batch.weights.sum()
        updates, optimizer_state = update(
            gradients, state.optimizer_state, state.params, value=sums["loss"] / sums["images"]
        )
        params = optax.apply_updates(state.params, updates)
        sums["gradient_norm"] = jax.lax.cond(with_norm, norm, lambda _: jnp.float32(0), gradients)
        if with_gradients:
            sums["gradients"] = gradients
        state = state.replace(params=params, buffers=buffers, optimizer_state=optimizer_state)
        return state.replace(step=state.step + 1), sums

    return jax.jit(train_step, donate_argnums=0, static_argnames="with_gradients")


def norm(gradients: Any) -> Array:
    """The length of all the gradients together."""
    return optax.tree.norm(gradients).astype(jnp.float32)


def _accuracy(logits: Array, labels: Array) -> Array:
    """1 or 0 for a one-hot label; for a mixed one, the predicted class's share."""
    return jnp.take_along_axis(labels, logits.argmax(-1, keepdims=True), -1)[:, 0]
