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
from imgcls_jax.options import Precision
from imgcls_jax.training.accumulation import accumulate_gradients
from imgcls_jax.training.forward import Forward
from imgcls_jax.training.optimizer_update import optimizer_update
from imgcls_jax.training.routes import summing_in_float32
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
        over any number of steps, and divide by "images" once. Its "gradient_norm" makes a step up
        to 10% slower, and is 0 with `with_norm=False`. `with_gradients=True` adds "gradients".
    """
    metrics = {"accuracy": _accuracy, **(metrics or {})}
    reserved_names = {"loss", "images", "gradients", "gradient_norm", *metrics}

    def default_objective(forward: Forward, batch: Batch, context: Context) -> tuple:
        logits, _ = forward(batch.images)
        return loss(logits, batch.labels), logits, context.extra

    def compute_loss(params: Any, state: TrainState, batch: Batch, key: Array) -> tuple:
        variables = state.replace(params=params).variables
        forward = Forward(model, variables, key, pixel_range, precision)
        context = Context(variables["params"], state.step, jax.random.fold_in(key, 0), state.extra)
        result = (objective or default_objective)(forward, batch, context)
        losses, logits, extra = _checked(result, batch)

        # The loss is the sum of the objective's terms and the model's. Each is also logged.
        terms = list(losses.items()) if isinstance(losses, dict) else []
        for name, values in forward.sown_losses:  # a call may have had more images than the batch
            terms.append(
                (name, values if jnp.shape(values) == batch.weights.shape else jnp.mean(values))
            )
        totals = [_sum(batch, name, values) for name, values in terms]
        if not isinstance(losses, dict):
            totals.append(_sum(batch, "loss", losses, allow_scalar=objective is not None))
        sums: dict[str, Any] = {"loss": sum(totals[1:], totals[0])}
        for name, values in terms + forward.logged:
            name = f"{name}_term" if name in reserved_names else name
            sums[name] = sums.get(name, 0) + _sum(batch, name, values)
        for name, metric in metrics.items():
            sums[name] = _sum(batch, name, metric(logits, batch.labels), allow_scalar=False)
        # Divide by the full batch size, so that images in a short last batch get no more weight.
        mean = sums["loss"] / (len(batch.weights) * accumulate)
        return mean, (sums, {"buffers": forward.buffers, "extra": extra})

    @summing_in_float32  # on a GPU, sums in bfloat16 would lose too much
    def micro_batch_gradients(state: TrainState, batch: Batch, key: Array) -> tuple:
        gradients, results = jax.grad(compute_loss, has_aux=True)(state.params, state, batch, key)
        return gradients, *results

    def train_step(
        state: TrainState, batch: Batch, with_norm: bool = True, *, with_gradients: bool = False
    ) -> tuple[TrainState, dict[str, Array]]:
        # Randomness depends only on the seed and the step, so a resumed run gets the same.
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key_data), state.step)
        augment_key, model_key = jax.random.split(key)
        if augment:
            batch = augment(augment_key, batch)

        def batch_gradients(params: Any) -> tuple:
            """Of the whole batch. To change the gradients that the optimizer gets, do it here."""
            start = state.replace(params=params)
            return accumulate_gradients(micro_batch_gradients, accumulate, start, batch, model_key)

        gradients, sums, new_fields = batch_gradients(state.params)
        sums["images"] = batch.weights.sum()
        updates, optimizer_state = optimizer_update(
            optimizer,
            gradients,
            state,
            value=sums["loss"] / sums["images"],
            grad_fn=lambda params, *_: batch_gradients(params)[0],  # for SAM's second gradient
        )
        params = optax.apply_updates(state.params, updates)

        sums["gradient_norm"] = jax.lax.cond(with_norm, norm, lambda _: jnp.float32(0), gradients)
        if with_gradients:
            sums["gradients"] = gradients
        new_fields |= {"step": state.step + 1, "params": params, "optimizer_state": optimizer_state}
        return state.replace(**new_fields), sums

    return jax.jit(train_step, donate_argnums=0, static_argnames="with_gradients")


def norm(gradients: Any) -> Array:
    """The global L2 norm."""
    return optax.tree.norm(gradients).astype(jnp.float32)


def _checked(result: Any, batch: Batch) -> tuple:
    if not isinstance(result, tuple) or len(result) != 3:
        raise UserError("An objective must return three things: losses, logits, context.extra.")
    if (shape := jnp.shape(result[1])) != batch.labels.shape:
        raise UserError(f"The logits must have shape {batch.labels.shape}, not {shape}.")
    return result


def _sum(batch: Batch, name: str, values: Array, allow_scalar: bool = True) -> Array:
    """Over the batch, without the padding images, whose weight is 0."""
    if (shape := jnp.shape(values)) != batch.weights.shape and (shape or not allow_scalar):
        raise UserError(f"{name} must give a value for each image, not an array of shape {shape}.")
    return jnp.sum(values * batch.weights)


def _accuracy(logits: Array, labels: Array) -> Array:
    """1 or 0 for a one-hot label; for a mixed one, the predicted class's share."""
    return jnp.take_along_axis(labels, logits.argmax(-1, keepdims=True), -1)[:, 0]
