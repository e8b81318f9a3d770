"""The learning-rate finder, or range test (Smith, 2015): a short run at a rising rate."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import optax

from imgcls_jax.errors import NotFinite, UserError
from imgcls_jax.experiment import Experiment
from imgcls_jax.runtime import files
from imgcls_jax.runtime.process import prepare_process
from imgcls_jax.training.epoch_runner import EpochRunner
from imgcls_jax.workflows.checks import check_experiment
from imgcls_jax.workflows.setup import set_up_afresh

STEPS = 200
LOWEST, HIGHEST = 1e-6, 10.0
SMOOTHING = 9  # steps
DIVERGED = 2  # times the first loss


def range_test(experiment: Experiment, out: Path) -> dict[str, Any]:
    """Write range_test.png and .json in `out`. It sees only training images."""
    check_experiment(experiment)
    prepare_process()
    rising = optax.exponential_decay(LOWEST, STEPS - 1, HIGHEST / LOWEST)
    experiment = replace(experiment, schedule=lambda peak_rate, total_steps: rising)
    setup = set_up_afresh(experiment)
    state, trainer, losses = setup.state, setup.runner.trainer, []
    del setup  # and its images on the device
    epochs = range(math.ceil(STEPS / trainer.steps_per_epoch))
    batches = np.concatenate([trainer.order(epoch) for epoch in epochs])
    # With one batch to an epoch, the usual runner reports the loss of every step.
    stepwise = replace(trainer.experiment, sampler=lambda random, labels, step: batches[step])
    sizes = {"steps_per_epoch": 1, "images_per_epoch": trainer.batch_size}
    runner = EpochRunner(replace(trainer, experiment=stepwise, **sizes), state)  # type: ignore[arg-type]
    for _ in range(STEPS):
        try:
            state, sums = runner.run_epoch(state)
        except NotFinite:
            break
        losses.append(runner.means(sums)["loss"])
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
    from imgcls_jax.reports.series_figures import lr_finder_curve

    lr_finder_curve(out / "range_test.png", result, smooth)
    files.write_json(out / "range_test.json", result)
    return result
