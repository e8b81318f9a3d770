"""This project as a contender: the real loop, and the graph that a saved run predicts with."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from imgcls_jax.benchmark.job import device_of, load_experiment
from imgcls_jax.benchmark.worker import Contender
from imgcls_jax.evaluation.score import count_parameters
from imgcls_jax.inference.batches import Classify, compute_logits
from imgcls_jax.inference.graph import export_graph, load_graph
from imgcls_jax.runtime import cluster
from imgcls_jax.runtime.process import prepare_process
from imgcls_jax.training.epoch_runner import EpochRunner
from imgcls_jax.training.trainer import make_trainer


def build(job: dict[str, Any], images: np.ndarray, labels: np.ndarray, **changes: Any) -> Contender:
    prepare_process()
    experiment = replace(load_experiment(job["script"], job["changes"]), **changes)
    trainer = make_trainer(experiment, images, labels, job["classes"])
    state = trainer.initial_state()
    loop = EpochRunner(trainer, state)

    def train() -> None:
        nonlocal state
        state, _ = loop.run_epoch(state)

    @cache
    def classify() -> Classify:
        variables = cluster.local_copy(state.variables)
        graph = export_graph(trainer.model, variables, images.shape[1:], experiment.pixel_range)
        return partial(load_graph(graph), variables)

    def infer(batch_size: int) -> object:
        return compute_logits(classify(), images, batch_size)

    return Contender(train, infer, count_parameters(state.variables), *device_of(state))
