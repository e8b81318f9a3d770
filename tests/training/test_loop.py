"""The step and the loop, against arithmetic done by hand."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import noise, tiny_experiment

from imgcls_jax import UserError, models
from imgcls_jax.layers import mode
from imgcls_jax.training import create_state, epoch_runner, make_batch, make_train_step
from imgcls_jax.training.epoch_runner import EpochRunner
from imgcls_jax.training.precise_bn import make_precise_bn
from imgcls_jax.training.trainer import make_trainer

IMAGES, LABELS = noise(21, 4, 4, 1), np.arange(21, dtype=np.int32) % 3
LINEAR = partial(models.MLP, hidden=())


class PlainLinen(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, *, train):
        x = nn.BatchNorm(use_running_average=not train)(images)
        x = nn.Dropout(0.1, deterministic=not train)(nn.Conv(2, (3, 3))(x))
        return nn.Dense(self.num_classes)(x.reshape(len(x), -1))


def start(**changes):
    trainer = make_trainer(tiny_experiment("", **{"batch_size": 8} | changes), IMAGES, LABELS, 3)
    state = trainer.initial_state()
    return EpochRunner(trainer, state), state


def test_an_epoch_is_gradient_descent_over_every_image_once(each_device):
    runner, state = start(
        model=LINEAR,
        optimizer=optax.sgd,
        pixel_range=(-1, 1),
        precision="float32",
        learning_rate=0.5,
    )
    weights, bias = (np.array(state.params["Dense_0"][name]) for name in ("kernel", "bias"))
    order = np.array(runner.trainer.order(0)).ravel()[:21]
    assert sorted(order) == list(range(21))
    losses, norms = [], []
    for chosen in np.split(order, [8, 16]):
        x, y = IMAGES[chosen].reshape(-1, 16) / 127.5 - 1, np.eye(3)[LABELS[chosen]]
        p = np.exp(x @ weights + bias)
        p /= p.sum(1, keepdims=True)
        losses += list(-np.log(p[y == 1]))
        dweights, dbias = x.T @ (p - y) / 8, (p - y).sum(0) / 8
        norms.append(np.linalg.norm([*dweights.ravel(), *dbias]))
        weights, bias = weights - 0.5 * dweights, bias - 0.5 * dbias

    state, sums = runner.run_epoch(state)
    means = runner.means(sums)
    np.testing.assert_allclose(state.params["Dense_0"]["kernel"], weights, atol=1e-5)
    assert means["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    # Every tenth step, or else the last of each call, by the share of its batch that is new.
    norm = norms[0] if each_device == "cpu" else np.average(norms, weights=[8, 8, 5])
    assert means["gradient_norm"] == pytest.approx(norm, rel=1e-5)
    assert not np.array_equal(runner.trainer.order(0), runner.trainer.order(1))


def test_augmentation_gets_a_fresh_key_and_the_epoch():
    seen = []

    def spy(key, batch):
        jax.debug.callback(
            lambda *x: seen.append(tuple(map(float, x))), jax.random.uniform(key), batch.epoch
        )
        return batch

    runner, state = start(model=LINEAR, augment=spy)
    runner.run_epoch(runner.run_epoch(state)[0])
    jax.effects_barrier()
    assert len({draw for draw, _ in seen}) == 6
    assert sorted(epoch for _, epoch in seen) == [0, 0, 0, 1, 1, 1]


@pytest.mark.slow
def test_the_bits_do_not_depend_on_how_steps_are_grouped(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("only the CPU promises this")

    def weights_after_two_epochs(seconds):
        monkeypatch.setattr(epoch_runner, "SECONDS_PER_CALL", seconds)
        runner, state = start()
        return jax.device_get(runner.run_epoch(runner.run_epoch(state)[0])[0].variables)

    np.testing.assert_equal(weights_after_two_epochs(0), weights_after_two_epochs(1e9))


def test_calls_stay_short_however_many_epochs_pass(monkeypatch):
    monkeypatch.setattr(epoch_runner, "SECONDS_PER_CALL", 1e-9)
    runner, state = start(model=LINEAR)
    reports = []
    for _ in range(4):
        state, _ = runner.run_epoch(state, None, reports.append)
    assert set(reports) == set(range(12))


def test_a_plain_convolution_is_never_put_in_a_loop_on_the_cpu():
    with jax.default_device("cpu"):
        assert start()[0].calls.length is None
        assert start(model=PlainLinen)[0].calls.length == 1


def test_statistics_are_sound_after_three_steps(each_route):
    runner, state = start(model=PlainLinen, batch_size=7)
    state, _ = runner.run_epoch(state)
    measured = make_precise_bn(runner.trainer, runner.room)(state.variables, 0)["batch_stats"][
        "BatchNorm_0"
    ]
    assert measured["mean"][0] == pytest.approx(IMAGES.mean() / 255, rel=0.01)
    assert measured["var"][0] == pytest.approx(np.var(IMAGES / 255), rel=0.05)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_statistics_are_those_of_the_augmented_images(each_route, accumulate):
    def brighten(key, batch):
        assert len(batch.images) == 21  # the whole batch, as in the step
        shift = batch.labels.argmax(1) * batch.indices + batch.epoch
        return batch.replace(images=batch.images + shift[:, None, None, None])

    runner, state = start(model=PlainLinen, batch_size=21, augment=brighten, accumulate=accumulate)
    statistics = make_precise_bn(runner.trainer, runner.room)(state.variables, 5)["batch_stats"]
    expected = IMAGES.mean() / 255 + np.mean(LABELS * np.arange(21)) + 5
    assert statistics["BatchNorm_0"]["mean"][0] == pytest.approx(expected, rel=0.01)


def test_a_non_finite_loss_names_its_step(each_route):
    def poison(key, batch):
        return batch.replace(images=jnp.where(batch.epoch == 1, jnp.nan, batch.images))

    runner, state = start(model=LINEAR, augment=poison)
    state, _ = runner.run_epoch(state)
    with pytest.raises(UserError, match="at step 4"):
        runner.run_epoch(state)


def test_a_loss_must_be_per_image():
    with pytest.raises(UserError, match="a value for each image"):
        start(loss=lambda logits, labels: logits.mean())


def test_the_public_step_learns_and_reuses_its_buffers():
    model, optimizer = LINEAR(num_classes=3), optax.adam(0.3)
    state, step = create_state(model, optimizer, (4, 4, 1)), make_train_step(model, optimizer)
    first, batch = state, make_batch(IMAGES[:6], LABELS[:6], num_classes=3)
    for _ in range(40):
        state, sums = step(state, batch)
    assert sums["accuracy"] == sums["images"] == 6
    assert first.params["Dense_0"]["kernel"].is_deleted()


def test_the_seed_decides_the_weights_and_the_order():
    (one, first), (other, second) = (start(model=LINEAR, seed=seed) for seed in (0, 1))
    assert not np.array_equal(one.trainer.order(0), other.trainer.order(0))
    assert not np.array_equal(*(x.params["Dense_0"]["kernel"] for x in (first, second)))


def test_dropout_draws_another_mask_at_each_step():
    model, optimizer = PlainLinen(3), optax.sgd(0)
    state, step = create_state(model, optimizer, (4, 4, 1)), make_train_step(model, optimizer)
    state, first = step(state, make_batch(IMAGES, LABELS, 3))
    assert step(state, make_batch(IMAGES, LABELS, 3))[1]["loss"] != first["loss"]


def test_the_model_is_traced_in_the_experiments_precision_and_slices():
    seen = set()

    class Spy(nn.Module):
        num_classes: int

        @nn.compact
        def __call__(self, images, *, train):
            seen.add((len(images), mode.product_dtype()))
            return nn.Dense(self.num_classes)(images.mean((1, 2)))

    start(model=Spy, precision="bfloat16", accumulate=2)
    assert (4, jnp.bfloat16) in seen


def test_an_optimizer_is_told_the_mean_loss_of_a_short_last_batch():
    def update(gradients, state, params, *, value):
        return jax.tree.map(jnp.zeros_like, gradients), value

    remember = optax.GradientTransformationExtraArgs(lambda params: jnp.float32(0), update)
    runner, state = start(model=LINEAR, optimizer=lambda _: remember, loss=lambda x, y: y.sum(1))
    assert runner.run_epoch(state)[0].optimizer_state == 1
