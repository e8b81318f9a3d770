"""Plain Flax as a contender: stock linen layers in an ordinary jitted loop, on default settings."""

from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from imgcls_jax import layers, patterns
from imgcls_jax.batch import make_batch, rescale
from imgcls_jax.benchmark.job import load_experiment
from imgcls_jax.benchmark.worker import Contender
from imgcls_jax.evaluation.score import count_numbers


def build(job: dict[str, Any], images: np.ndarray, labels: np.ndarray) -> Contender:
    experiment = load_experiment(job["script"], job["changes"])
    model = experiment.model(num_classes=job["classes"])
    total_steps = job["steps"] * experiment.epochs
    optimizer = experiment.optimizer(experiment.schedule(experiment.learning_rate, total_steps))

    def apply(variables: dict, images: jax.Array, **options: Any) -> Any:
        with layers.plain():
            return model.apply(variables, rescale(images, experiment.pixel_range), **options)

    @partial(jax.jit, donate_argnums=0)
    def step(state: tuple, frozen: Any, images: jax.Array, labels: jax.Array) -> tuple:
        params, buffers, optimizer_state, key = state
        key, augment_key, dropout_key = jax.random.split(key, 3)
        batch = make_batch(images, labels, job["classes"])
        batch = experiment.augment(augment_key, batch) if experiment.augment else batch

        def loss_of(params: Any) -> tuple:
            options = {"train": True, "rngs": {"dropout": dropout_key}, "mutable": list(buffers)}
            variables = {"params": patterns.merge(params, frozen), **buffers}
            logits, updated = apply(variables, batch.images, **options)
            return experiment.loss(logits, batch.labels).mean(), (logits, updated)

        (loss, (logits, buffers)), gradients = jax.value_and_grad(loss_of, has_aux=True)(params)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        state = optax.apply_updates(params, updates), buffers, optimizer_state, key
        return state, (loss, (logits.argmax(-1) == labels).mean())

    predict = jax.jit(lambda variables, images: apply(variables, images / 255, train=False))
    initialise = jax.jit(partial(model.init, train=False))
    buffers = dict(initialise(jax.random.key(0), images[:1].astype(np.float32)))
    count = count_numbers(buffers)
    params, frozen = patterns.split(buffers.pop("params"), experiment.frozen)
    state = params, buffers, optimizer.init(params), jax.random.key(1)
    shuffler = np.random.default_rng(0)

    def train() -> object:
        nonlocal state
        history = []
        for chosen in shuffler.permutation(len(images)).reshape(job["steps"], -1):
            state, metrics = step(state, frozen, images[chosen], labels[chosen])
            history.append(metrics)
        return np.mean(jax.device_get(history), axis=0)

    def infer() -> object:
        variables = {"params": patterns.merge(state[0], frozen), **state[1]}
        return np.concatenate([predict(variables, x) for x in np.split(images, job["steps"])])

    return Contender(train, infer, count)
