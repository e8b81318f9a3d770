"""int8 convolution, against float32 and against arithmetic done by hand."""

import re
from dataclasses import replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import noise, stop_at, tiny_experiment, without_times

from imgcls_jax import UserError, layers, models, run
from imgcls_jax.layers import int8, mode, slicing
from imgcls_jax.training.epoch_runner import EpochRunner
from imgcls_jax.training.trainer import make_trainer


@pytest.fixture(autouse=True)
def on_a_cpu():
    with jax.default_device("cpu"):
        yield


def three_products(layer, x, kernel, gradient=None):
    @jax.jit
    def all_three(x, kernel):
        y, pull_back = jax.vjp(lambda x, k: layer.apply({"params": {"kernel": k}}, x), x, kernel)
        random = np.random.default_rng(1).normal(size=y.shape)
        return y, *pull_back(jnp.full(y.shape, random if gradient is None else gradient, y.dtype))

    with mode.int8_convolutions():
        return all_three(x, kernel)


@pytest.mark.parametrize("slice_size", [2**22, 2**9])
@pytest.mark.parametrize(
    ("sides", "window", "padding"),
    [
        ((7, 9), (3, 3), "SAME"),
        ((8, 5), (3, 3), "VALID"),
        ((2, 2), (3, 3), "SAME"),
        ((6, 7), (2, 5), ((3, -1), (0, 2))),
    ],
)
def test_each_channel_is_within_three_percent_whatever_its_scale(
    sides, window, padding, slice_size, monkeypatch
):
    monkeypatch.setattr(slicing, "ELEMENTS_PER_SLICE", slice_size)
    random = np.random.default_rng(0)
    scales = np.logspace(-6, 6, 48)
    x = (random.normal(size=(6, *sides, 48)) * scales).astype("f")
    kernel = (random.normal(size=(*window, 48, 64)) / scales[:, None]).astype("f")
    ours, theirs = (
        three_products(conv(64, window, padding=padding, use_bias=False), x, kernel)
        for conv in (layers.Conv, nn.Conv)
    )
    for found, expected, axes in zip(ours, theirs, [(0, 1, 2), (0, 1, 2), (0, 1, 3)], strict=True):
        error = np.sqrt(np.square(found - expected).sum(axes) / np.square(expected).sum(axes))
        assert 1e-4 < error.min() <= error.max() < 0.03


@pytest.mark.parametrize("shape", [(1, 400, 400, 17), (160, 32, 32, 17)])
def test_a_sum_over_more_pixels_than_int32_can_hold_is_right(shape):
    layer = layers.Conv(17, (1, 2), padding="VALID", use_bias=False)
    pixels = shape[0] * shape[1] * (shape[2] - 1)
    assert pixels * 127**2 > 2**31
    assert int8.pays(pixels, np.ones((1, 2, 17, 17)), int8.Window(1, 2))
    dkernel = three_products(layer, np.ones(shape, "f"), np.ones((1, 2, 17, 17), "f"), 1)[2]
    np.testing.assert_allclose(dkernel, pixels, rtol=1e-4)


def test_a_layer_so_wide_that_its_output_could_overflow_keeps_its_route():
    assert int8.pays(1, np.empty((7, 7, 2700, 64)), int8.Window(7, 7))
    assert not int8.pays(1, np.empty((7, 7, 2800, 64)), int8.Window(7, 7))
    assert not int8.pays(1, np.empty((7, 7, 64, 2800)), int8.Window(7, 7))


def test_the_largest_value_never_rounds_past_127():
    values = np.random.default_rng(0).lognormal(0, 10, 200_000).astype("f")
    levels, _ = jax.jit(partial(int8.quantise, dither=True))(np.stack([values, -values]))
    assert 126 <= levels[0].min() <= levels[0].max() <= 127
    assert -127 <= levels[1].min() <= levels[1].max() <= -126


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_dithering_keeps_the_mean_of_values_under_half_a_level(dtype):
    values = np.random.default_rng(0).uniform(0, 0.4, (100_000, 1)).astype(dtype).astype("f")
    values[0] = 127
    levels, scales = int8.quantise(jnp.asarray(values), dither=True)
    assert levels[1:].mean() * scales[0] == pytest.approx(0.2, rel=0.03)


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_zeros_stay_zeros_and_what_is_not_finite_shows(value):
    x = np.zeros((8, 8, 8, 64), "f")
    x[3, 4, 5, 6] = value
    layer = layers.Conv(64, (3, 3), use_bias=False)
    y, dx, dkernel = three_products(layer, x, np.ones((3, 3, 64, 64), "f"), gradient=0)
    assert not np.any(dx)
    assert not np.isfinite(y).all() if value else not np.any(y) and not np.any(dkernel)


def test_a_gradient_of_a_gradient_is_refused():
    layer, x = layers.Conv(48, (3, 3)), jnp.ones((1, 4, 4, 48))
    variables = layer.init(jax.random.key(0), x)

    def penalty(variables):
        return jax.grad(lambda x: layer.apply(variables, x).sum())(x).sum()

    with mode.int8_convolutions(), pytest.raises(UserError, match="gradient of a gradient"):
        jax.grad(penalty)(variables)


@pytest.mark.parametrize("layer", [layers.Conv(48, (3, 3)), layers.Dense(48)])
def test_an_empty_batch_gives_an_empty_result(layer):
    variables = layer.init(jax.random.key(0), jnp.ones((1, 4, 4, 48)))
    with mode.int8_convolutions():
        assert layer.apply(variables, jnp.ones((0, 4, 4, 48))).shape == (0, 4, 4, 48)


WIDE = partial(models.SimpleCNN, widths=(48, 64), hidden=8)


@pytest.mark.slow
def test_the_step_takes_xlas_fast_kernels_for_wide_layers_only():
    experiment = tiny_experiment("", model=WIDE, precision="int8", batch_size=8)
    trainer = make_trainer(experiment, noise(8, 4, 4, 3), np.arange(8, dtype=np.int32) % 2, 2)
    state = trainer.initial_state()
    text = trainer.make_step().lower(state, trainer.abstract_batch()).compile().as_text()
    assert len(re.findall(r"= s32\S+ convolution\(", text)) == 2
    assert "s32[3,3," not in text  # the slow kernel widens its operands first
    assert EpochRunner(trainer, state).calls.length is None


@pytest.mark.slow
def test_an_int8_run_learns_resumes_exactly_and_is_scored_in_float32(
    photos, tmp_path, monkeypatch, no_report
):
    experiment = tiny_experiment(photos, model=WIDE, precision="int8", epochs=3)
    whole = run(experiment, tmp_path / "whole")
    stop_at(5, experiment, tmp_path / "stopped", monkeypatch)
    resumed = run(experiment, tmp_path / "stopped", resume=True)
    assert without_times(resumed.history) == without_times(whole.history)
    assert (whole.config["precision"], whole.result["test_accuracy"]) == ("int8", 1)
    assert {x.dtype.name for x in jax.tree.leaves(whole.variables)} == {"float32"}
    usual = run(replace(experiment, precision="auto"), tmp_path / "usual")
    assert usual.graph == whole.graph
    assert usual.history[0]["train_loss"] != whole.history[0]["train_loss"]
