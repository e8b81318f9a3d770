"""The training step: augment a batch, take the gradient of its loss, and update the parameters.

This is the one place where a gradient is taken. Look for `jax.grad`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from imgcls_jax.data.batch import Augmentation, Batch, PerExample
from imgcls_jax.errors import UserError
from imgcls_jax.optimizers import call_update
from imgcls_jax.options import Precision
from imgcls_jax.training.accumulation import accumulate_gradients
from imgcls_jax.training.forward import Forward
from imgcls_jax.training.routes import summing_in_float32, unrolling
from imgcls_jax.training.state import TrainState


class Context(NamedTuple):
    """What an objective may use, beside the model and the batch.

    Attributes:
        params: The model's parameters. Gradients flow through them.
        step: How many steps have been taken.
        key: A random key, which is new for each step and micro-batch.
        extra: The method's own state, from `init_extra` or from the step before.
    """

    params: Any
    step: Array
    key: PRNGKeyArray
    extra: Any


Objective = Callable[[Forward, Batch, Context], tuple[Array | dict[str, Array], Array, Any]]
TrainStep = Callable[..., tuple[TrainState, dict[str, Array]]]


def make_train_step(
    model: nn.Module,
    optimizer: optax.GradientTransformation,
    *,
    loss: PerExample = optax.softmax_cross_entropy,
    objective: Objective | None = None,
    metrics: Mapping[str, PerExample] | None = None,
    augment: Augmentation | None = None,
    pixel_range: tuple[float, float] = (0, 1),
    precision: Precision = "auto",
    accumulate: int = 1,
) -> TrainStep:
    """Compile one step of training.

    Args:
        model: A linen module that takes `(images, *, train)` and returns logits.
        optimizer: An optax transformation.
        loss, objective, metrics, augment, pixel_range, precision, accumulate: As in `Experiment`.

    Returns:
        A function `(state, batch) -> (state, sums)`, which reuses the old state's memory. `sums`
        has "loss", "accuracy", each metric and each named loss, summed over the batch. Add them up
        over any number of steps, and divide by "images" once. Its "gradient_norm" costs up to a
        tenth of a step, and is 0 after `with_norm=False`. `with_gradients=True` adds "gradients".
    """
    measures = {"accuracy": _accuracy, **(metrics or {})}
    taken = {"loss", "images", "gradients", "gradient_norm", *measures}

    def usual_objective(forward: Forward, batch: Batch, context: Context) -> tuple:
        logits, _ = forward(batch.images)
        return loss(logits, batch.labels), logits, context.extra

    def compute_loss(params: Any, state: TrainState, batch: Batch, key: Array) -> tuple:
        variables = state.replace(params=params).variables
        forward = Forward(model, variables, key, pixel_range, precision)
        context = Context(variables["params"], state.step, forward.spare_key, state.extra)
        result = (objective or usual_objective)(forward, batch, context)
        if not isinstance(result, tuple) or len(result) != 3:
            raise UserError("An objective must return three things: losses, logits, context.extra.")
        losses, logits, extra = result

        terms = list(losses.items()) if isinstance(losses, dict) else []
        sums = {"loss": jnp.float32(0) if terms else _sum_over(batch, "loss", losses)}
        for name, values in (*terms, *forward.sown_losses):
            total = _sum_over(batch, name, values, may_be_scalar=True)
            name = f"{name}_term" if name in taken else name
            sums |= {"loss": sums["loss"] + total, name: sums.get(name, 0) + total}
        for name, measure in measures.items():
            sums[name] = _sum_over(batch, name, measure(logits, batch.labels))
        # Over the full batch size, so that an image in a short last batch weighs no more.
        mean = sums["loss"] / (len(batch.weights) * accumulate)
        return mean, (sums, {"buffers": forward.buffers, "extra": extra})

    @summing_in_float32
    def compute_gradients(state: TrainState, batch: Batch, key: Array) -> tuple:
        gradients, results = jax.grad(compute_loss, has_aux=True)(state.params, state, batch, key)
        return gradients, *results

    def train_step(
        state: TrainState, batch: Batch, with_norm: bool = True, *, with_gradients: bool = False
    ) -> tuple[TrainState, dict[str, Array]]:
        # Randomness depends only on the seed and the step, so a resumed run draws the same.
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key_data), state.step)
        augment_key, model_key = jax.random.split(key)
        if augment:
            batch = augment(augment_key, batch)

        def gradients_at(params: Any) -> tuple:
            there = state.replace(params=params)
            return accumulate_gradients(compute_gradients, accumulate, there, batch, model_key)

        gradients, sums, changes = gradients_at(state.params)
        sums["images"] = batch.weights.sum()
        updates, optimizer_state = unrolling(call_update)(
            optimizer,
            (gradients, state.optimizer_state, state.params),
            value=sums["loss"] / sums["images"],
            grad_fn=lambda params, *_: gradients_at(params)[0],  # SAM asks again, elsewhere
        )
        params = optax.apply_updates(state.params, updates)

        sums["gradient_norm"] = jax.lax.cond(with_norm, norm, lambda _: jnp.float32(0), gradients)
        if with_gradients:
            sums["gradients"] = gradients
        changes |= {"step": state.step + 1, "params": params, "optimizer_state": optimizer_state}
        return state.replace(**changes), sums

    return jax.jit(train_step, donate_argnums=0, static_argnames="with_gradients")


def norm(gradients: Any) -> Array:
    """The length of all the gradients together."""
    return optax.tree.norm(gradients).astype(jnp.float32)


def _sum_over(batch: Batch, name: str, values: Array, may_be_scalar: bool = False) -> Array:
    """Without the repeats that fill an epoch's last batch, whose weight is 0."""
    if (shape := jnp.shape(values)) != batch.weights.shape and (shape or not may_be_scalar):
        wanted = "a scalar or " * may_be_scalar + "a value for each image"
        raise UserError(f"{name} must give {wanted}, not an array of shape {shape}.")
    return jnp.sum(values * batch.weights)


def _accuracy(logits: Array, labels: Array) -> Array:
    """1 or 0 for a one-hot label; for a mixed one, the predicted class's share."""
    return jnp.take_along_axis(labels, logits.argmax(-1, keepdims=True), -1)[:, 0]
