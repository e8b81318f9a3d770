"""Runs that a release stopped midway, under jax 0.10 or 0.12, take their next steps.

Beside each is unbroken.json: the history and test loss of the same run when it was not stopped.
stopped_with_extra is from 0.4.0, and the others are from 0.3.0.
"""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import optax
import pytest
from helpers import tiny_experiment, without_times, write_scans

from imgcls_jax import (
    Experiment,
    UserError,
    augment,
    evaluate,
    metrics,
    models,
    open_run,
    optimizers,
    run,
    samplers,
)

EXPERIMENT = Experiment(
    data="fashion_mnist_sample",
    model=partial(models.SimpleCNN, widths=(4, 4), hidden=8),
    augment=augment.flip,
    optimizer=optimizers.averaged(partial(optax.sgd, momentum=0.9)),
    schedule=optax.cosine_decay_schedule,
    learning_rate=0.05,
    epochs=4,
    train_size=200,
    validation=0.01,
    precision="float32",
)


@pytest.fixture(params=["stopped_between_epochs", "stopped_within_an_epoch"])
def stopped(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "run")


@pytest.mark.slow
def test_it_ends_as_it_would_have(stopped, no_report, each_route):
    unbroken = json.loads((stopped / "unbroken.json").read_text())
    closely = 0.2 if each_route == "gpu" else 1e-3  # one validation image is 9 points
    resumed = run(EXPERIMENT, stopped, resume=True)
    assert "Epochs done: 2." in (stopped / "log.txt").read_text()
    for ours, theirs in zip(
        *map(without_times, (resumed.history, unbroken["history"])), strict=True
    ):
        if each_route != "cpu":  # it takes the norm of other steps
            ours["gradient_norm"] = theirs["gradient_norm"]
        assert ours == pytest.approx(theirs, rel=closely)
    assert resumed.result["test_loss"] == pytest.approx(unbroken["test_loss"], rel=closely)


def compare_code_with(folder, monkeypatch):
    """A resume would not, after any upgrade of flax or optax."""
    versions = json.loads((folder / "config.json").read_text())["versions"]
    if versions["jax"] != jax.__version__:
        pytest.skip("only the same jax lowers a step to the same text")
    monkeypatch.setattr("imgcls_jax.training.fingerprint.version", versions.get)


def test_an_edit_is_still_noticed(stopped, monkeypatch):
    compare_code_with(stopped, monkeypatch)

    def flip(key, batch):  # under the same name, so the settings look the same
        return augment.flip(key, batch, alternate=True)

    with pytest.raises(UserError, match="code of the augmentation has changed"):
        run(replace(EXPERIMENT, augment=flip), stopped, resume=True)


@pytest.mark.slow
def test_it_keeps_the_images_and_pixels_that_it_had(tmp_path, no_report):
    """Today val/ would be the test set, and the 12-bit pixels 16 times as bright."""
    out = shutil.copytree(Path(__file__).with_name("stopped_on_own_data"), tmp_path / "run")
    data, before = write_scans(tmp_path / "scans"), (out / "split.json").read_text()
    unbroken = json.loads((out / "unbroken.json").read_text())
    assert evaluate(open_run(out), data).dataset.ids.tolist() == json.loads(before)["test_ids"]
    resumed = run(tiny_experiment(data, precision="float32"), out, resume=True)
    assert (out / "split.json").read_text() == before
    assert resumed.result["test_loss"] == pytest.approx(unbroken["test_loss"], rel=0.01)
    assert evaluate(open_run(out)).loss == resumed.result["test_loss"]


def with_targets(forward, batch, context):
    logits, _ = forward(batch.images)
    targets = 0.9 * context.extra[batch.indices] + 0.1 * jax.nn.softmax(logits)
    losses = {"fit": optax.softmax_cross_entropy(logits, jax.lax.stop_gradient(targets))}
    return losses, logits, context.extra.at[batch.indices].set(targets)


WITH_EXTRA = replace(
    EXPERIMENT,
    objective=with_targets,
    init_extra=lambda params, labels, num_classes: jax.nn.one_hot(labels, num_classes),
    sampler=samplers.balanced,
    validation_metrics={"macro_f1": metrics.macro_f1},
    train_size=192,
)


@pytest.mark.slow
def test_an_objective_goes_on_with_its_state(tmp_path, monkeypatch, no_report):
    """If this says that the training step has changed, raise STEP_VERSION."""
    out = shutil.copytree(Path(__file__).with_name("stopped_with_extra"), tmp_path / "run")
    unbroken = json.loads((out / "unbroken.json").read_text())
    compare_code_with(out, monkeypatch)
    resumed = run(WITH_EXTRA, out, resume=True)
    closely = 1e-3 if jax.default_backend() == "cpu" else 0.2
    assert resumed.result["test_loss"] == pytest.approx(unbroken["test_loss"], rel=closely)
