"""The learning-rate range test (Smith, 2015): a short run at a rate that keeps rising."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import optax

from imgcls_jax import files
from imgcls_jax.batch import make_batch
from imgcls_jax.errors import UserError
from imgcls_jax.experiment import Experiment
from imgcls_jax.reports.model_summary import model_summary
from imgcls_jax.runtime.process import prepare_process
from imgcls_jax.training.trainer import make_trainer

STEPS = 200
LOWEST, HIGHEST = 1e-6, 10.0
SMOOTHING = 9  # steps
DIVERGED = 2  # times the first loss


def range_test(experiment: Experiment, out: Path) -> dict[str, Any]:
    """Write range_test.png and .json in `out`. It sees only training images."""
    experiment.check()
    prepare_process()
    rising = optax.exponential_decay(LOWEST, STEPS - 1, HIGHEST / LOWEST)
    train = experiment.load_splits().train
    experiment = replace(experiment, schedule=lambda peak_rate, total_steps: rising)
    trainer = make_trainer(experiment, train, train.labels, len(train.class_names))
    model_summary(trainer.model, train.image_shape, trainer.num_classes)  # names what does not fit
    trainer.check_batch_norm()
    state, step, losses = trainer.initial_state(), trainer.make_step(), []
    epochs = range(math.ceil(STEPS / trainer.steps_per_epoch))
    for indices in np.concatenate([trainer.order(epoch) for epoch in epochs])[:STEPS]:
        batch = make_batch(train.images(indices), train.labels[indices], trainer.num_classes)
        state, sums = step(state, batch)
        if not math.isfinite(loss := float(sums["loss"] / sums["images"])):
            break
        losses.append(loss)
        if np.median(losses[-SMOOTHING:]) > DIVERGED * np.mean(losses[:SMOOTHING]):
            break
    if not losses:
        raise UserError("The loss is not finite at the first step. Check the model and the loss.")
    rates = np.geomspace(LOWEST, HIGHEST, STEPS)[: len(losses)]
    half = SMOOTHING // 2
    smooth = [float(np.mean(losses[max(0, i - half) : i + half + 1])) for i in range(len(losses))]
    # The floor of the curve is often wide. At its far end, training is about to break down.
    on_floor = np.array(smooth) <= min(smooth) + 0.1 * (smooth[0] - min(smooth))
    result = {
        "suggested_rate": float(rates[on_floor][-1] / 10),
        "rates": rates.tolist(),
        "losses": losses,
    }
    from imgcls_jax.reports.series_figures import rate_range

    rate_range(out / "range_test.png", result, smooth)
    files.write_json(out / "range_test.json", result)
    return result
