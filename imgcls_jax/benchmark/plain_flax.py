"""Plain Flax as a contender: stock linen layers in an ordinary jitted loop, a step to a call."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from imgcls_jax import layers
from imgcls_jax.benchmark.job import device_of, load_experiment
from imgcls_jax.benchmark.worker import Contender
from imgcls_jax.data.batch import make_batch, rescale
from imgcls_jax.evaluation.score import count_parameters
from imgcls_jax.inference.batches import compute_logits
from imgcls_jax.models import patterns
from imgcls_jax.training.optimizer_update import call_update


def build(
    job: dict[str, Any], images: np.ndarray, labels: np.ndarray, bfloat16: bool = False
) -> Contender:
    experiment = load_experiment(job["script"], job["changes"])
    model = experiment.model(num_classes=job["classes"])
    total_steps = job["steps"] * experiment.epochs
    optimizer = experiment.optimizer(experiment.schedule(experiment.learning_rate, total_steps))

    def apply(params: Any, buffers: dict, images: jax.Array, dtype: Any, **options: Any) -> Any:
        params, images = optax.tree.cast((params, rescale(images, experiment.pixel_range)), dtype)
        with layers.plain():
            return model.apply({"params": params, **buffers}, images, **options)

    @partial(jax.jit, donate_argnums=0)
    def step(state: tuple, frozen: Any, data: tuple, order: jax.Array) -> tuple:
        params, buffers, optimizer_state, key, position = state
        images, labels = (array[order[position % len(order)]] for array in data)
        key, augment_key, dropout_key = jax.random.split(key, 3)
        batch = make_batch(images, labels, job["classes"])
        batch = experiment.augment(augment_key, batch) if experiment.augment else batch

        def loss_of(params: Any) -> tuple:
            options = {"train": True, "rngs": {"dropout": dropout_key}, "mutable": list(buffers)}
            params, dtype = patterns.merge(params, frozen), "bfloat16" if bfloat16 else "float32"
            logits, updated = apply(params, buffers, batch.images, dtype, **options)
            loss = experiment.loss(logits.astype(jnp.float32), batch.labels).mean()
            return loss, (logits, updated)

        (loss, (logits, buffers)), gradients = jax.value_and_grad(loss_of, has_aux=True)(params)
        offered = {"value": loss, "grad_fn": lambda x, *_: jax.grad(loss_of, has_aux=True)(x)[0]}
        updates, optimizer_state = call_update(
            optimizer, (gradients, optimizer_state, params), **offered
        )
        state = optax.apply_updates(params, updates), buffers, optimizer_state, key, position + 1
        return state, (loss, (logits.argmax(-1) == labels).mean())

    @jax.jit
    def predict(params: Any, buffers: dict, images: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return apply(params, buffers, images / 255, "float32", train=False)

    initialise = jax.jit(partial(model.init, train=False))
    buffers = dict(initialise(jax.random.key(0), images[:1].astype(np.float32)))
    count = count_parameters(buffers)
    params, frozen = patterns.split(buffers.pop("params"), experiment.frozen)
    state = params, buffers, optimizer.init(params), jax.random.key(1), jnp.int32(0)
    data, shuffler = jax.device_put((images, labels)), np.random.default_rng(0)

    def train() -> object:
        nonlocal state
        order = jnp.asarray(shuffler.permutation(len(images)).reshape(job["steps"], -1))
        history = []
        for _ in range(job["steps"]):
            state, metrics = step(state, frozen, data, order)
            history.append(metrics)
        return np.mean(jax.device_get(history), axis=0)

    def infer(batch_size: int) -> object:
        classify = partial(predict, patterns.merge(state[0], frozen), state[1])
        return compute_logits(classify, images, batch_size)

    return Contender(train, infer, count, *device_of(params))
