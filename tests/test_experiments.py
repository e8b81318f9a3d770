"""The shipped scripts."""

import importlib
import json
import signal
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import noise, python, tiny_experiment

from experiments import cifar10_distill, cifar10_sam, sweep
from imgcls_jax import main, models, open_run
from imgcls_jax.evaluation.score import count_parameters
from imgcls_jax.workflows.checks import check_experiment


@pytest.mark.parametrize(
    ("name", "shape", "classes", "count"),
    [
        ("cifar10_vgg", (32, 32, 3), 10, 10_428_778),
        ("cifar100_vgg", (32, 32, 3), 100, 10_428_778 + 90 * 1025),
        ("mnist_mlp", (28, 28, 1), 10, 11_935),
        ("fashion_dnn", (28, 28, 1), 10, 575_050),
        ("fashion_cnn", (28, 28, 1), 10, 2_686_426),
        ("fashion_small_cnn", (28, 28, 1), 10, 1_199_882),
        ("fashion_augment", (28, 28, 1), 10, 1_199_882),
        ("landmark_cnn", (256, 256, 3), 12, 5_984_870),
    ],
)
def test_counts_are_the_tutorials(name, shape, classes, count):
    experiment = importlib.import_module(f"experiments.{name}").experiment
    check_experiment(experiment)
    initialise = partial(experiment.model(num_classes=classes).init, train=False)
    assert (
        count_parameters(jax.eval_shape(initialise, jax.random.key(0), jnp.ones((1, *shape))))
        == count
    )


class TutorialVGG(nn.Module):
    """In the tutorial's own order: concatenate, ReLU, then pool."""

    @nn.compact
    def __call__(self, x, *, train):
        norm = partial(nn.BatchNorm, use_running_average=not train, epsilon=1e-3)
        for width in (3, 4):
            y = nn.relu(norm()(nn.Conv(width, (3, 3))(x)))
            x = nn.relu(jnp.concatenate([norm()(nn.Conv(width, (3, 3))(y)), x], -1))
            x = nn.max_pool(x, (2, 2), (2, 2)) if width == 3 else x.reshape(len(x), -1)
        for _ in range(2):
            x = nn.relu(norm()(nn.Dense(6)(x)))
        return nn.Dense(2)(x)


@pytest.mark.slow
def test_vgg_is_the_tutorials_function():
    ours, images = models.VGGLike(2, widths=(3, 4), hidden=6, dropout=0), noise(5, 6, 6, 3) / 255
    variables = jax.jit(partial(ours.init, train=False))(jax.random.key(0), images)
    with jax.default_matmul_precision("highest"):
        a, b = (
            jax.jit(partial(model.apply, train=True, mutable=True))(variables, images)[0]
            for model in (ours, TutorialVGG())
        )
    np.testing.assert_allclose(a, b, atol=1e-4)


def test_quickstart_learns_real_images():
    done = python("-m", "experiments.quickstart", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["test_accuracy"] >= 0.83
    assert result["test_images"] == 1000


@pytest.mark.slow
def test_throughput_times_both_contenders(photos, tmp_path):
    out = tmp_path / "out"
    flags = ("--data", photos, "--batch-size", 8, "--rounds", 1, "--trace", "--out", out)
    done = python("-m", "experiments.throughput", "mnist_mlp", *flags)
    assert done.returncode == 0, done.stderr
    rows = json.loads((out / "throughput.json").read_text())["experiments"]["mnist_mlp"]
    assert [row["contender"] for row in rows] == ["imgcls-jax", "plain Flax"]
    for row in rows:
        assert row["images_per_second"] * row["step_ms"] / 1000 == pytest.approx(8)
        assert row["contender"] in done.stdout
    assert (out / "throughput.png").exists() and list(out.rglob("*.xplane.pb"))


@pytest.mark.slow
def test_the_sweep_goes_on_where_it_stopped(photos, tmp_path, monkeypatch, capsys, no_report):
    presses = [signal.SIGINT]

    def press_once(folder, row):
        while presses:
            signal.raise_signal(presses.pop())

    experiment = tiny_experiment(photos, model=models.MLP, epochs=2, on_epoch=press_once)
    for name, value in {"experiment": experiment, "RATES": [1e-9, 0.01], "SEEDS": [0]}.items():
        monkeypatch.setattr(sweep, name, value)
    with pytest.raises(SystemExit, match=f"--out {tmp_path}$"):
        sweep.sweep(tmp_path)
    sweep.sweep(tmp_path)
    printed = capsys.readouterr()
    assert printed.err.count("epoch 1/2") == 2 and "#1: learning_rate=0.01" in printed.out


@pytest.mark.slow
def test_sam_and_distillation_train_through_their_flags(photos, tmp_path, capsys, no_report):
    def train(script, name, *flags):
        small = ["--data", str(photos), "--epochs", "6", "--batch-size", "16", "--json"]
        main(script.experiment, [*small, "--out", str(tmp_path / name), *flags])
        return open_run(tmp_path / name)

    teacher = train(cifar10_sam, "sam", "--depth", "10", "--widen", "1")
    student = train(cifar10_distill, "student", "--teacher", str(teacher.folder))
    assert teacher.result["test_accuracy"] == student.result["test_accuracy"] == 1
    last = student.history[-1]
    assert last["train_loss"] == pytest.approx(last["train_labels"] + last["train_teacher"])
    with pytest.raises(SystemExit):
        train(cifar10_distill, "no teacher")
    assert "--teacher, or train alone with --alpha 0" in capsys.readouterr().err
