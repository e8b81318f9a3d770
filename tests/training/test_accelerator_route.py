"""The code that a GPU runs, here on a CPU."""

import signal
from dataclasses import replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import accelerator_route, noise, tiny_experiment, without_times

from imgcls_jax import augment, evaluate, models, open_run, optimizers, run
from imgcls_jax.errors import Interrupted
from imgcls_jax.training import create_state, display, make_batch, make_train_step, routes
from imgcls_jax.training.epoch_runner import EpochRunner
from imgcls_jax.training.multi_step import MultiStep
from imgcls_jax.training.trainer import make_trainer

IMAGES, LABELS = noise(43, 4, 4, 1), np.arange(43, dtype=np.int32) % 3


@pytest.fixture(autouse=True)
def on_a_cpu():
    with jax.default_device("cpu"):
        yield


@pytest.mark.slow
def test_a_run_trains_stops_resumes_and_scores(photos, tmp_path, monkeypatch, no_report):
    groups = {"Conv_*/kernel": optimizers.muon, "*": optax.adam}
    experiment = tiny_experiment(
        photos,
        batch_size=4,
        epochs=3,
        augment=augment.compose(augment.flip, augment.mixup),
        optimizer=optimizers.averaged(optimizers.grouped(groups)),
    )

    def press_in_the_second_epoch(*_):
        return lambda step: 11 < step < 17 and signal.raise_signal(signal.SIGINT)

    with accelerator_route():
        unbroken = run(experiment, tmp_path / "unbroken")
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            patch.setattr(display, "_progress_reporter", press_in_the_second_epoch)
            run(experiment, tmp_path / "run")
        assert len(open_run(tmp_path / "run").history) == 1
        resumed = run(experiment, tmp_path / "run", resume=True)
    assert unbroken.config["precision"] == "bfloat16" and "accelerator" in unbroken.config["device"]
    assert unbroken.result["test_accuracy"] == unbroken.best["validation_accuracy"] == 1
    np.testing.assert_equal(resumed.variables, unbroken.variables)
    assert without_times(resumed.history) == without_times(unbroken.history)
    assert evaluate(open_run(resumed.folder)).loss == pytest.approx(
        resumed.result["test_loss"], 1e-4
    )


@pytest.mark.parametrize("model", [models.MLP, partial(models.SimpleCNN, widths=(4,), hidden=8)])
@pytest.mark.slow
def test_discarded_steps_leave_no_trace(model):
    """Eleven steps do not divide into calls, and an epoch is taken up in the middle of a call."""
    optimizer = optimizers.averaged(partial(optax.noisy_sgd, key=0, eta=1e-4))
    changes = {"model": model, "optimizer": optimizer, "precision": "float32", "batch_size": 4}
    trainer = make_trainer(tiny_experiment("", **changes), IMAGES, LABELS, 3)
    state = trainer.initial_state()
    loop = EpochRunner(trainer, state)
    expected, expected_sums = loop.run_epoch(loop.run_epoch(state)[0])

    state = trainer.initial_state()
    state, sums = EpochRunner(trainer, state).run_epoch(state, None, lambda step: True)
    with accelerator_route():
        loop = EpochRunner(trainer, state)
        assert state.step == 1 and 11 % loop.calls.length
        state, sums = loop.run_epoch(loop.run_epoch(state, sums)[0])
    assert state.step == 22 and sums["images"] == 43
    assert sums["loss"] == pytest.approx(expected_sums["loss"], rel=1e-4)
    assert sums["gradient_norm"] == pytest.approx(expected_sums["gradient_norm"], rel=0.7)
    for pair in zip(*(jax.tree.leaves(x.eval_variables) for x in (state, expected)), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4)


def test_few_steps_are_discarded_whatever_the_epochs_length():
    trainer = make_trainer(
        tiny_experiment("", model=models.MLP), noise(32, 32, 32, 3), LABELS[:32], 3
    )
    with accelerator_route():
        calls = MultiStep(trainer, jax.eval_shape(trainer.initial_state))
        for steps in (*range(100, 400), 1407, 10_007):
            calls._trainer = replace(trainer, steps_per_epoch=steps)
            length = calls._fixed_length()
            assert length >= 20 and -steps % length <= 0.02 * steps


class Broadcasts(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, *, train):
        x = nn.remat(nn.Conv)(self.num_classes, (1, 1), kernel_init=nn.initializers.zeros)(images)
        assert self.is_initializing() or x.dtype == jnp.bfloat16
        return (x + self.param("shift", nn.initializers.zeros, (self.num_classes,))).mean((1, 2))


def test_the_model_is_bfloat16_but_its_sums_and_weights_are_float32():
    model, optimizer = Broadcasts(2), optax.sgd(1)
    state = create_state(model, optimizer, (32, 32, 1))
    batch = make_batch(noise(8, 32, 32, 1), np.zeros(8, int), 2)
    with accelerator_route():
        step = make_train_step(model, optimizer)
        equations = list(routes._equations(step.trace(state, batch).jaxpr.jaxpr))
        state, _ = step(state, batch)
    sums = [x for x in equations if x.primitive is jax.lax.reduce_sum_p]
    assert sums and all(x.invars[0].aval.dtype != jnp.bfloat16 for x in sums)
    assert state.params["shift"].dtype == jnp.float32
    np.testing.assert_array_equal(state.params["shift"], [0.5, -0.5])
