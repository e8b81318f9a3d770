"""Sown losses, objectives, optimizers, samplers and set metrics, against sums done by hand."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import noise, tiny_experiment
from hypothesis import given
from hypothesis import strategies as st

from imgcls_jax import Experiment, UserError, metrics, models, open_run, optimizers, run, samplers
from imgcls_jax.training import create_state, make_batch, make_train_step
from imgcls_jax.training.epoch_runner import EpochRunner
from imgcls_jax.training.trainer import make_trainer

pytestmark = pytest.mark.usefixtures("no_report")

IMAGES, LABELS = noise(8, 2, 2, 1), np.arange(8, dtype=np.int32) % 3
BATCH = make_batch(IMAGES, LABELS, 3)
LINEAR = partial(models.MLP, hidden=())
ASCENT = optax.chain(optax.contrib.normalize(), optax.sgd(0.5))


def stepped(model, optimizer, steps=1, **options):
    state = create_state(model, optimizer, (2, 2, 1))
    start = jax.tree.map(np.array, state.params)
    step = make_train_step(model, optimizer, precision="float32", **options)
    for _ in range(steps):
        state, sums = step(state, BATCH)
    return start, state, sums


def mean_loss(params):
    logits = LINEAR(3).apply({"params": params}, BATCH.images, train=False)
    return optax.softmax_cross_entropy(logits, BATCH.labels).mean()


def assert_close(found, expected):
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), found, expected)


class Penalised(nn.Module):
    name_of_loss: str
    options: tuple = ()

    @nn.compact
    def __call__(self, images, *, train):
        logits = (dense := nn.Dense(3))(images.reshape(len(images), -1))
        for _ in range(2):
            penalty = jnp.sum(dense.variables["params"]["kernel"] ** 2) / 4
            self.sow("losses", self.name_of_loss, penalty, *self.options)
        return logits


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("name", "logged", "options"),
    [("l2", "l2", ()), ("loss", "loss_term", ()), ("l2", "l2", (jnp.add, lambda: 0.0))],
)
def test_a_sown_loss_is_added_once_for_the_batch(each_device, accumulate, name, logged, options):
    start, state, sums = stepped(Penalised(name, options), optax.sgd(1), accumulate=accumulate)
    kernel = start["Dense_0"]["kernel"]
    expected = -jax.grad(mean_loss)(start)["Dense_0"]["kernel"]  # the penalty's cancels the kernel
    assert_close(state.params["Dense_0"]["kernel"], expected)
    assert sums[logged] / 8 == pytest.approx(np.sum(kernel**2) / 2, rel=1e-5)
    assert (sums["loss"] - sums[logged]) / 8 == pytest.approx(float(mean_loss(start)), rel=1e-5)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("is_opaque", [True, False])
def test_sam_is_the_papers_update(each_device, is_opaque, accumulate):
    sam = optax.chain(
        optax.clip(99), optax.contrib.sam(optax.sgd(0.1), ASCENT, opaque_mode=is_opaque)
    )
    start, state, _ = stepped(LINEAR(3), sam, 2 - is_opaque, accumulate=accumulate)
    gradient = jax.grad(mean_loss)(start)
    perturbed = optax.tree.add_scale(start, 0.5 / optax.tree.norm(gradient), gradient)
    expected = optax.tree.add_scale(start, -0.1, jax.grad(mean_loss)(perturbed))
    assert_close(state.eval_variables["params"], expected)


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, optimizers.averaged])
def test_perturbed_weights_are_never_scored_or_averaged(wrap):
    sam = wrap(lambda schedule: optax.contrib.sam(optax.sgd(schedule), ASCENT))
    start, state, _ = stepped(LINEAR(3), sam(optax.constant_schedule(0.0)), steps=3)
    assert optax.tree.norm(optax.tree.sub(state.params, start)) == pytest.approx(0.5, rel=1e-4)
    assert_close(state.eval_variables["params"], start)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_schedule_free_scores_the_mean_of_its_steps(each_device, is_grouped):
    def optimizer(schedule):
        return optax.contrib.schedule_free(optax.sgd(schedule), schedule, b1=0.9)

    chosen = optimizers.grouped({"*/bias": optimizer, "*": optimizer}) if is_grouped else optimizer
    x, state, _ = stepped(LINEAR(3), chosen(optax.constant_schedule(0.5)), steps=4)
    z = x
    for count in range(1, 5):
        y = optax.incremental_update(z, x, 0.1)
        z = optax.tree.add_scale(z, -0.5, jax.grad(mean_loss)(y))
        x = optax.incremental_update(z, x, 1 / count)
    assert_close(state.eval_variables["params"], x)


def run_epoch(**changes):
    experiment = tiny_experiment("", **{"model": LINEAR, "batch_size": 4} | changes)
    trainer = make_trainer(experiment, IMAGES, LABELS, 3)
    state = trainer.initial_state()
    return EpochRunner(trainer, state).run_epoch(state)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_objective_sees_each_sampled_image_once_and_keeps_its_state(each_route, accumulate):
    def counting(forward, batch, context):
        extra = context.extra.at[batch.indices].add(batch.weights)
        return batch.weights, forward(batch.images)[0], extra

    state, sums = run_epoch(
        objective=counting,
        init_extra=lambda params, labels, num_classes: np.zeros(len(labels), np.float32),
        sampler=lambda random, labels, epoch: [7, 7, 0, 7, 3, 0],
        accumulate=accumulate,
    )
    assert state.extra.tolist() == [2, 0, 0, 1, 0, 0, 0, 3]
    assert (state.step, sums["images"]) == (2, 6)


@pytest.mark.slow
def test_a_mean_teacher_can_start_from_the_parameters_and_each_call_drops_other_units():
    def objective(forward, batch, context):
        (logits, _), (other, _) = forward(batch.images), forward(batch.images, params=context.extra)
        gap = {"gap": jnp.abs(logits - other).sum(1)}
        return gap, logits, optax.incremental_update(context.params, context.extra, 0.1)

    options = {"objective": objective, "init_extra": lambda params, *_: params, "batch_size": 8}
    assert run_epoch(**options)[1]["gap"] == 0
    assert run_epoch(**options, model=partial(models.SimpleCNN, widths=(4,)))[1]["gap"] > 0


@given(st.lists(st.integers(1, 60), min_size=2, max_size=6), st.integers(0, 999))
def test_balanced_sampling_shows_each_class_and_each_of_its_images_evenly(sizes, seed):
    random = np.random.default_rng(seed)
    labels = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    chosen = samplers.balanced(random, labels, 0)
    uses = np.bincount(chosen, minlength=len(labels))
    assert len(chosen) == len(labels) and np.ptp(np.bincount(labels[chosen])) <= 1
    assert all(np.ptp(uses[labels == label]) <= 1 for label in range(len(sizes)))


def test_set_metrics_by_hand():
    logits, labels = np.eye(4)[[0, 0, 1, 1, 2]], np.array([0, 0, 0, 1, 1])
    assert metrics.macro_f1(logits, labels) == pytest.approx((4 / 5 + 1 / 2 + 0) / 3)
    assert metrics.balanced_accuracy(logits, labels) == pytest.approx((2 / 3 + 1 / 2) / 2)


@pytest.mark.parametrize(
    ("sign", "mode", "epochs"), [(1, "auto", 3), (-1, "auto", 5), (1, "min", 5)]
)
def test_a_set_metric_chooses_the_checkpoint_and_stops_training(
    photos, tmp_path, sign, mode, epochs
):
    values, groups = iter([np.nan, 0.9, 0.5, 0.1, 0.2, 0.0]), np.arange(5) > 1

    def metric(logits, labels):
        is_made_up = logits.std() > 0.5
        return sign * (logits.argmax(1) == labels)[groups].mean() if is_made_up else next(values)

    changes = {"keep_best": "f", "keep_best_mode": mode, "patience": 1 if epochs == 3 else 2}
    model = partial(LINEAR, kernel_init=nn.initializers.zeros)
    experiment = tiny_experiment(photos, model=model, validation_metrics={"f": metric}, **changes)
    finished = run(replace(experiment, learning_rate=1e-5), tmp_path)
    assert (len(finished.history), finished.result["best_epoch"]) == (epochs, epochs - 1)


class Layer(nn.Module):
    is_for_each_image: bool

    @nn.compact
    def __call__(self, x, _):
        self.sow("losses", "cost", x[:, 0] if self.is_for_each_image else x[:, 0].mean())
        return x, None


class Scanned(nn.Module):
    num_classes: int
    is_for_each_image: bool = False
    collection: str = "losses"

    @nn.compact
    def __call__(self, images, *, train):
        layers = nn.scan(Layer, variable_axes={self.collection: 0}, length=8)  # as many as images
        x, _ = layers(self.is_for_each_image)(images.reshape(len(images), -1), None)
        return nn.Dense(self.num_classes)(x)


@pytest.mark.parametrize("is_for_each_image", [False, True])
def test_the_losses_of_scanned_layers_are_added_up(is_for_each_image):
    def two_views(forward, batch, context):
        return 0.0, forward(jnp.concatenate([batch.images] * 2))[0][:8], None

    for objective in (None, two_views):
        sums = stepped(Scanned(3, is_for_each_image), optax.sgd(1), objective=objective)[2]
        assert sums["cost"] == pytest.approx(8 * IMAGES[:, 0, 0].sum() / 255, rel=1e-5)


@pytest.mark.slow
def test_an_attack_in_the_objective_changes_no_statistics_and_a_log_adds_no_loss(each_route):
    def attacking(forward, batch, context):
        def loss(images, train=True):
            return optax.softmax_cross_entropy(forward(images, train=train)[0], batch.labels).sum()

        def ascend(_, images):
            return images + 0.01 * jnp.sign(jax.grad(loss)(images))

        logits, _ = forward(batch.images)
        attacked = jax.lax.fori_loop(0, 2, ascend, ascend(0, batch.images))
        forward.log("harm", loss(attacked, train=False))
        return optax.softmax_cross_entropy(logits, batch.labels), logits, None

    model = models.SimpleCNN(3, widths=(4,))
    _, plain, plain_sums = stepped(model, optax.sgd(1))
    _, state, sums = stepped(model, optax.sgd(1), objective=attacking)
    assert_close((state.variables, sums["loss"]), (plain.variables, plain_sums["loss"]))
    assert sums["harm"] > 0


def test_a_saved_run_refuses_to_give_a_gradient_of_zero():
    teacher = open_run(Path(__file__).parents[1] / "run_folder/format_3")
    images = jnp.zeros((1, *teacher.image_shape))
    with pytest.raises(UserError, match="classify has no gradient"):
        jax.grad(lambda x: teacher.classify(x).sum())(images)
    assert jax.grad(lambda x: (x * teacher.classify(images)).sum())(1.0) != 0


def test_sam_on_two_batches_follows_the_whole_schedule():
    only_the_last = optax.piecewise_constant_schedule(1e-9, {5: 1e9})
    start, state, _ = stepped(LINEAR(3), optax.contrib.sam(optax.sgd(only_the_last), ASCENT), 6)
    _, once, _ = stepped(LINEAR(3), optax.contrib.sam(optax.sgd(1), ASCENT), 2)
    assert_close(state.params, once.params)
    assert optax.tree.norm(optax.tree.sub(state.params, start)) > 0.1


def test_lookahead_scores_the_slow_parameters():
    start, fast, _ = stepped(LINEAR(3), optax.sgd(0.5), steps=2)
    optimizer = optimizers.lookahead(optax.sgd, sync_period=2, slow_step=0.25)
    _, state, _ = stepped(LINEAR(3), optimizer(optax.constant_schedule(0.5)), steps=3)
    assert_close(state.eval_variables["params"], optax.incremental_update(fast.params, start, 0.25))


class Normalised(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, *, train):
        return nn.Dense(self.num_classes)(nn.BatchNorm(not train)(images.mean((1, 2))))


def test_precise_bn_follows_a_curriculum(photos, tmp_path):
    def curriculum(random, labels, epoch):
        return np.resize(np.flatnonzero(labels == epoch), 8)

    experiment = tiny_experiment(
        photos, model=Normalised, sampler=curriculum, epochs=2, validation=0
    )
    train = experiment.load_splits().train
    expected = train.images(curriculum(None, train.labels, 1)).mean((0, 1, 2)) / 255
    assert_close(
        run(experiment, tmp_path).variables["batch_stats"]["BatchNorm_0"]["mean"], expected
    )


def test_a_subclass_overrides_a_setting_without_an_annotation():
    @dataclass(frozen=True, kw_only=True)
    class Short(Experiment):
        epochs = 1
        optimizer = optax.sgd

        @staticmethod
        def loss(logits, labels):
            return logits - labels

    short = Short(data="", model=LINEAR)
    assert (short.epochs, short.optimizer, short.loss(3, 1)) == (1, optax.sgd, 2)


def test_a_method_follows_its_flags_and_can_be_replaced():
    @dataclass(frozen=True, kw_only=True)
    class Wide(Experiment):
        width: int = 2

        def model(self, num_classes):
            return models.MLP(num_classes, (self.width,))

    assert replace(Wide(data=""), width=7).model(num_classes=3).hidden == (7,)
    assert replace(Wide(data=""), model=LINEAR).model is LINEAR


class Probabilities(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, *, train):
        return nn.softmax(nn.Dense(self.num_classes)(images.mean((1, 2))))


def growing(forward, batch, context):
    return batch.weights, forward(batch.images)[0], batch.weights


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": Probabilities}, "ends in a softmax"),
        ({"model": partial(Scanned, collection="params")}, "cost would be lost"),
        (
            {"optimizer": lambda rate: optax.lookahead(optax.sgd(rate), 5, 0.5)},
            "optimizers.lookahead",
        ),
        ({"validation_metrics": {"f": lambda x, y: y}}, "f must return one float"),
        ({"validation_metrics": {"f": lambda x, y: np.nan}, "keep_best": "f"}, "--keep-best-mode"),
        ({"objective": lambda f, b, c: (0.0, f(b.images)[0][:1], None)}, r"shape \(16, 3\), not"),
        ({"keep_best": "f1"}, "must be loss or accuracy, not f1"),
        ({"validation_metrics": {"loss": metrics.macro_f1}}, "already a metric called loss"),
        ({"sampler": lambda random, labels, epoch: labels - 1}, "integers from 0 to 42"),
        ({"sampler": lambda random, labels, epoch: range(9 + epoch)}, "9 images for epoch 0"),
        ({"objective": growing}, "shapes and dtypes that init_extra gave"),
        ({"objective": lambda *x: growing(*x)[0]}, "must return three things"),
        ({"init_extra": lambda *_: 0}, "Give objective too"),
    ],
)
def test_mistakes_are_named(photos, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        run(tiny_experiment(photos, **{"model": LINEAR} | changes), tmp_path)
