"""Losses, schedules, optimizers and the settings that recipes are made of."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
import scipy.special
from helpers import noise, tiny_experiment

from imgcls_jax import UserError, losses, models, optimizers, run, schedules
from imgcls_jax.training.epoch_runner import EpochRunner
from imgcls_jax.training.trainer import make_trainer

RATE = optax.constant_schedule(0.1)
AVERAGED = optimizers.averaged(optax.sgd)
IMAGES, LABELS = noise(16, 4, 4, 1), np.arange(16, dtype=np.int32) % 3


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def stepped(optimizer, params, gradients):
    optimizer = optimizer(RATE)
    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(params), params)
    return optax.apply_updates(params, updates)


def trainer_for(**changes):
    settings = {"model": partial(models.MLP, hidden=(5,)), "precision": "float32"} | changes
    return make_trainer(tiny_experiment("", **settings), IMAGES, LABELS, 3)


def test_smoothing_and_class_weights():
    logits, labels, weights = normal(4, 3), [0, 2, 1, 2], np.array([1, 5, 0.5])
    surprise = -scipy.special.log_softmax(logits, axis=1)
    expected = (0.7 * surprise[range(4), labels] + 0.3 * surprise.mean(1)) * weights[labels]
    loss = partial(losses.cross_entropy, logits, np.eye(3)[labels], smoothing=0.3)
    np.testing.assert_allclose(loss(class_weights=tuple(weights)), expected, rtol=1e-5)
    with pytest.raises(UserError, match="2 values, but the data has 3"):
        loss(class_weights=(1, 2))


@pytest.mark.parametrize(
    ("schedule", "total", "expected"),
    [
        (schedules.linear, 4, [6, 4.5, 3, 1.5]),
        (partial(schedules.linear, warmup=0.4), 5, [2, 4, 6, 4, 2]),
        (partial(schedules.cosine, warmup=0.4), 5, [2, 4, 6, 4.5, 1.5]),
        (partial(schedules.cosine, warmup=0.9), 1, [6]),
    ],
)
def test_schedules(schedule, total, expected):
    np.testing.assert_allclose(list(map(schedule(6, total), range(total))), expected, rtol=1e-6)


def test_weight_decay_spares_biases_and_norms():
    params = {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2), "scale": jnp.ones(2)}
    optimizer = partial(optimizers.adamw, weight_decay=2)
    after = stepped(optimizer, params, optax.tree.zeros_like(params))
    means = {name: float(value.mean()) for name, value in after.items()}
    assert means == pytest.approx({"kernel": 0.8, "bias": 1, "scale": 1})


def test_muon_steps_along_the_nearest_orthogonal_matrix_from_unit_length():
    kernel, gradient = 7 * normal(3, 3, 2, 4), normal(3, 3, 2, 4, seed=1) * [1, 2, 5, 10]
    after = stepped(partial(optimizers.muon, iterations=5), {"k": kernel}, {"k": gradient})["k"]
    step = np.reshape(2 * kernel / np.linalg.norm(kernel) - after, (18, 4)) / 0.1
    nearest, _ = scipy.linalg.polar(gradient.reshape(18, 4))
    # The iteration takes each singular value near 1, not to it.
    np.testing.assert_allclose(scipy.linalg.svdvals(step), 1, atol=0.35)
    np.testing.assert_allclose(scipy.linalg.polar(step)[0], nearest, atol=1e-2)


def test_the_first_pattern_chooses_the_optimizer():
    params = {"a": {"bias": 0.0, "kernel": 0.0}, "head": {"bias": 0.0}}
    faster = partial(optimizers.scaled, optax.sgd)
    optimizer = optimizers.grouped({"head/*": faster(30), "*/bias": faster(20), "*": faster(10)})
    after = stepped(optimizer, params, optax.tree.ones_like(params))
    np.testing.assert_allclose(jax.tree.leaves(after), [-2, -1, -3], rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"frozen": ("Dense_7/*",)}, "'Dense_7/.*Paths look like Dense_0/bias"),
        ({"frozen": ("*",)}, "Every parameter is frozen"),
        ({"optimizer": optimizers.grouped({"*/bias": optax.sgd})}, "takes Dense_0/kernel"),
        ({"optimizer": optimizers.grouped({"*": optax.sgd, "*/bias": optax.sgd})}, "left for"),
        ({"optimizer": optimizers.muon}, "muon takes only kernels"),
        ({"optimizer": optimizers.grouped({"*/bias": AVERAGED, "*": optax.sgd})}, "around grouped"),
        ({"schedule": partial(schedules.linear, warmup=500)}, "warmup must be a fraction"),
        ({"initialise": lambda variables, images: None}, "must return all the variables"),
        ({"initialise": lambda variables, images: variables["params"]}, "must return all"),
        ({"initialise": models.whiten}, "needs a convolution named"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(UserError, match=message):
        trainer = trainer_for(**changes)
        EpochRunner(trainer, trainer.initial_state())


def test_frozen_parameters_escape_even_weight_decay():
    trainer = trainer_for(frozen=("Dense_0/k*",), optimizer=partial(optax.adamw, weight_decay=1))
    state = trainer.initial_state()
    before = jax.tree.map(np.array, state.variables)
    after = EpochRunner(trainer, state).run_epoch(state)[0].variables
    assert jax.tree.map(np.array_equal, before, after)["params"] == {
        "Dense_0": {"kernel": True, "bias": False},
        "Dense_1": {"kernel": False, "bias": False},
    }


def test_patterns_may_overlap_and_the_last_group_may_be_empty():
    optimizer = optimizers.grouped({"Dense_1/*": optax.sgd, "*": optax.adam})
    state = trainer_for(frozen=("Dense_0/*", "Dense_0/bias"), optimizer=optimizer).initial_state()
    assert (list(state.frozen_params), list(state.params)) == (["Dense_0"], ["Dense_1"])


def test_initialise_sees_training_images_as_the_model_does():
    def initialise(variables, images):
        np.testing.assert_allclose(
            np.sort(images, None), np.sort(IMAGES, None) / 127.5 - 1, 0, 1e-6
        )
        return jax.tree.map(lambda x: np.full(x.shape, 3, np.float16), variables)

    state = trainer_for(initialise=initialise, pixel_range=(-1, 1)).initial_state()
    assert all(np.all(x == 3) and x.dtype == np.float32 for x in jax.tree.leaves(state.params))


@pytest.mark.slow
def test_the_average_is_what_is_scored(photos, tmp_path, no_report):
    def bias(**changes):
        experiment = tiny_experiment(photos, batch_size=64, validation=0, **changes)
        return run(experiment).variables["params"]["Dense_1"]["bias"]

    first, second, third = (bias(epochs=epochs) for epochs in (1, 2, 3))
    expected = 0.1 * (first / 11 + second * 10 / 11) + 0.9 * third  # warming up, then at the decay
    averaged = bias(epochs=3, optimizer=optimizers.averaged(optax.adam, decay=0.1))
    np.testing.assert_allclose(averaged, expected, atol=1e-6)
    assert not np.allclose(averaged, third, atol=1e-4)


def test_early_stopping_also_holds_after_a_resume(photos, tmp_path, no_report):
    experiment = tiny_experiment(photos, epochs=30, patience=2, keep_best="accuracy")
    for resume in (False, True):
        finished = run(experiment, tmp_path / "run", resume=resume)
        accuracies = [row["validation_accuracy"] for row in finished.history]
        assert len(accuracies) == np.argmax(accuracies) + 3 < 30
    with pytest.raises(UserError, match="needs validation images"):
        run(replace(experiment, validation=0))
