"""What every contender is asked to do: an experiment, cut down to a second of its real data."""

import math
import runpy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from imgcls_jax import layers
from imgcls_jax.benchmark.networks import describe_for_peers
from imgcls_jax.data.batch import make_batch
from imgcls_jax.errors import UserError
from imgcls_jax.experiment import Experiment
from imgcls_jax.inference.batches import inference_batch_size
from imgcls_jax.runtime import devices, files
from imgcls_jax.training import create_state, make_train_step
from imgcls_jax.workflows.checks import check_experiment

ACCELERATOR_STEPS = 400
CPU_FLOPS, CPU_BYTES_PER_SECOND = 4e11, 5e10  # rough, and only to choose the length of a round
MOST_BYTES = 2**29  # of images, which every contender holds on the one device


def load_experiment(script: str, changes: dict[str, Any]) -> Experiment:
    if not Path(script).is_file():
        raise UserError(
            f"There is no script {script}. Name an experiment, or give a script's path."
        )
    experiment = runpy.run_path(script).get("experiment")
    if not isinstance(experiment, Experiment):
        raise UserError(f"{script} must have an Experiment called experiment.")
    experiment = replace(experiment, **changes)
    check_experiment(experiment)
    return experiment


def write_job(folder: Path, script: Path, changes: dict[str, Any], trace: Path) -> dict[str, Any]:
    experiment = load_experiment(str(script), changes)
    train = experiment.load_splits().train
    classes, batch_size = len(train.class_names), min(experiment.batch_size, len(train))
    cost = _step_cost(experiment, (batch_size, *train.image_shape), classes)
    if devices.target().is_cpu:
        seconds = cost["flops"] / CPU_FLOPS + cost["bytes accessed"] / CPU_BYTES_PER_SECOND
        steps = min(len(train) // batch_size, max(2, round(1 / seconds)))
    else:  # a small set is repeated, or the start of an epoch would be most of the time
        batch_bytes = batch_size * math.prod(train.image_shape)
        steps = max(2, min(ACCELERATOR_STEPS, MOST_BYTES // batch_bytes))
    chosen = np.resize(np.random.default_rng(0).permutation(len(train)), steps * batch_size)
    np.save(folder / "images.npy", train.images(chosen))
    np.save(folder / "labels.npy", train.labels[chosen])
    job = {
        "script": str(script),
        "changes": changes,
        "classes": classes,
        "batch_size": batch_size,
        "inference_batch_sizes": sorted(
            {batch_size, inference_batch_size(train.image_shape, len(chosen))}
        ),
        "steps": steps,
        "flops": cost["flops"],
        "learning_rate": experiment.learning_rate,
        "pixel_range": experiment.pixel_range,
        "network": describe_for_peers(experiment, classes),
        "has_own_step": bool(experiment.objective) or experiment.accumulate > 1,
        "trace": str(trace),
    }
    files.write_json(folder / "job.json", job)
    return job


def device_of(arrays: Any) -> tuple[str, Callable[[], int | None]]:
    """A JAX contender's `device` and `peak_device_bytes`."""
    used = list(jax.tree.leaves(arrays)[0].devices())
    name = used[0].device_kind if len(used) == 1 else f"{len(used)} x {used[0].device_kind}"
    return name, lambda: (used[0].memory_stats() or {}).get("peak_bytes_in_use")


def _step_cost(experiment: Experiment, shape: tuple[int, ...], classes: int) -> dict[str, float]:
    """XLA's count for the plain linen step, so that no contender gets credit for extra work."""
    model = experiment.model(num_classes=classes)
    optimizer = experiment.optimizer(experiment.schedule(experiment.learning_rate, 1000))
    with layers.plain(), jax.default_device("cpu"):
        start = partial(create_state, model, optimizer, shape[1:], frozen=experiment.frozen)
        state = jax.eval_shape(start)
        batch = make_batch(np.zeros(shape, np.uint8), np.zeros(shape[0], np.int32), classes)
        step: Any = make_train_step(model, optimizer, precision="float32")
        return step.lower(state, batch).cost_analysis()
