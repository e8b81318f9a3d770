"""Whole runs."""

import csv
import json
import re
import shutil
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import COLOURS, python, tiny_experiment, without_times, write, write_photos

from imgcls_jax import ReadOptions, UserError, evaluate, layers, models, open_run, run
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.runtime import outputs

pytestmark = pytest.mark.usefixtures("no_report")
LINEAR = partial(models.MLP, hidden=())
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU repeats its bits")


def test_a_run_learns_and_fills_its_folder(finished):
    assert finished.result["test_accuracy"] == 1
    assert finished.result["test_images"] == 12
    assert {path.name for path in finished.folder.iterdir()} == {
        *("config.json", "split.json", "script.py", "log.txt", "metrics.csv", "result.json"),
        *(
            "graph.stablehlo",
            "graph.jaxexport",
            "checkpoints",
            "figures",
            "report.html",
            ".imgcls-lock",
        ),
        *("held_out.npz", ".imgcls-output"),
    }
    rows = list(csv.DictReader((finished.folder / "metrics.csv").read_text().splitlines()))
    assert [row["epoch"] for row in rows] == list("12345")
    assert {"learning_rate", "gradient_norm", "seconds", "validation_loss"} <= set(rows[0])
    assert "epoch 5/5" in (finished.folder / "log.txt").read_text()


def test_its_weights_load_into_a_live_model(finished, photos):
    evaluation = evaluate(finished)
    model = tiny_experiment(photos).model(num_classes=3)
    with jax.default_matmul_precision("highest"):
        live = model.apply(finished.variables, evaluation.dataset.images() / 255, train=False)
    np.testing.assert_allclose(evaluation.logits, live, atol=1e-4)


def test_the_best_checkpoint_is_scored_and_not_the_last(photos, tmp_path):
    def unlearn(key, batch):  # from the fourth epoch on, every label is wrong
        return batch.replace(
            labels=jnp.roll(batch.labels, jnp.minimum(batch.epoch // 3, 1), axis=1)
        )

    result = run(tiny_experiment(photos, model=LINEAR, augment=unlearn, epochs=9), tmp_path)
    losses = [row["validation_loss"] for row in result.history]
    assert result.history[-1]["validation_accuracy"] < 0.5
    assert result.result["best_epoch"] == np.argmin(losses) + 1 <= 4
    assert evaluate(open_run(tmp_path)).accuracy == 1
    kept = sorted(int(path.name) for path in (tmp_path / "checkpoints").iterdir() if path.is_dir())
    assert kept == [result.best["step"], 27]


def test_a_last_step_that_blows_up_is_not_saved(photos, tmp_path):
    def schedule(peak, steps):
        return lambda step: jnp.where(step == steps - 1, jnp.nan, peak)

    with pytest.raises(UserError, match="stopped being finite at step 6"):
        run(
            tiny_experiment(photos, model=LINEAR, schedule=schedule, epochs=2, validation=0),
            tmp_path,
        )
    assert open_run(tmp_path).best["epoch"] == 1


def test_test_images_decide_nothing(tmp_path):
    histories = []
    for seed, colours in enumerate((COLOURS, {"red": COLOURS["blue"]}), start=1):
        write_photos(tmp_path / f"{seed}/train")
        write_photos(tmp_path / f"{seed}/test", each=2, colours=colours, seed=seed)
        experiment = tiny_experiment(tmp_path / str(seed), model=LINEAR, epochs=2)
        histories.append(without_times(run(experiment, tmp_path / f"run{seed}").history))
    assert histories[0] == histories[1]


@on_cpu
def test_the_seed_decides_the_result(finished, photos, tmp_path):
    same, other = (run(tiny_experiment(photos, seed=seed), tmp_path / str(seed)) for seed in (0, 1))
    np.testing.assert_equal(same.variables, finished.variables)
    assert other.result["test_loss"] != finished.result["test_loss"]


class Talkative(nn.Module):
    num_classes: int
    always_drops: bool = False

    @nn.compact
    def __call__(self, images, *, train):
        x = layers.Conv(3, (3, 3), feature_group_count=3, use_bias=False)(images).mean((1, 2))
        x = nn.Dropout(0.1, deterministic=not (train or self.always_drops))(x)
        self.sow("losses", "size", x.sum())
        jax.debug.print("{}", x.mean())
        return nn.Dense(self.num_classes)(x) * self.param("gain", nn.initializers.ones, ())


@pytest.mark.slow
def test_less_usual_models_and_optimizers(photos, tmp_path):
    def optimizer(schedule):
        return optax.chain(optax.noisy_sgd(schedule, key=0), optax.contrib.reduce_on_plateau())

    experiment = tiny_experiment(photos, model=Talkative, optimizer=optimizer, epochs=1)
    assert run(experiment, tmp_path).result["parameters"] == 27 + 12 + 1
    assert re.search(r"\ngain +1\nTalkative +40\n", (tmp_path / "log.txt").read_text())
    assert len(run(experiment, tmp_path, resume=True).history) == 1


def test_other_data_is_read_by_the_runs_own_keys(photos, tmp_path):
    data = load_dataset(photos)
    np.savez(tmp_path / "a.npz", x=data.images(), y=2 - data.labels, clean=data.labels)
    reading = ReadOptions(label_key="clean")
    result = run(tiny_experiment(tmp_path / "a.npz", model=LINEAR, reading=reading), tmp_path / "r")
    moved = (tmp_path / "a.npz").rename(tmp_path / "b.npz")
    with pytest.raises(UserError, match="--data"):
        evaluate(result)
    assert evaluate(result, moved).accuracy == 1


def test_a_run_never_overwrites_another(finished, photos, tmp_path):
    with pytest.raises(UserError, match="already exists"):
        run(tiny_experiment(photos), finished.folder)
    with pytest.raises(UserError, match="not a run folder"):
        run(tiny_experiment(photos), tmp_path / "typo", resume=True)
    with outputs.new_folder(None, "same second") as a, outputs.new_folder(None, "same second") as b:
        assert a != b


SCRIPT = """
import flax.linen as nn
from imgcls_jax import Experiment, main

class Mine(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, *, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Conv(4, (3, 3))(images))
        x = nn.Dropout(0.1, deterministic=not train)(nn.tanh(x))
        return nn.Dense(self.num_classes)(x.mean((1, 2)))

main(Experiment(data="photos", model=Mine, pixel_range=(-1, 1), learning_rate=0.05))
"""


@pytest.mark.slow
def test_a_run_evaluates_the_same_after_its_script_is_edited_and_its_folder_moved(tmp_path):
    write_photos(tmp_path / "photos")
    script = write(tmp_path / "mine.py", SCRIPT.encode())
    trained = python(script, "--epochs", 3, "--json", cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    (original,) = tmp_path.glob("runs/mine/*")
    moved = Path(shutil.move(original, tmp_path / "My Drive"))
    assert (moved / "script.py").read_text() == SCRIPT
    for copy in (script, moved / "script.py"):
        copy.write_text("raise SystemExit('a run must not execute this')")
    write_photos(tmp_path / "photos", seed=1)  # and the data has grown
    for command in (("imgcls_jax", "evaluate"), ("experiments.evaluate",)):
        scored = json.loads(python("-m", *command, moved, "--json", "--tta", "flip").stdout)
        assert scored.pop("test_accuracy_tta") > 0.9
        assert scored.items() <= json.loads(trained.stdout).items()


class Doubled(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, *, train):
        x = images.reshape(len(images), -1)
        return nn.Dense(self.num_classes)(x) + nn.Dense(self.num_classes)(x)


def test_a_users_own_parts(photos, tmp_path):
    def merge(model, variables):
        merged = jax.tree.map(jnp.add, *variables["params"].values())
        return LINEAR(model.num_classes, activation=lambda x: x), {"params": {"Dense_0": merged}}

    experiment = tiny_experiment(
        photos,
        model=Doubled,
        finalize=merge,
        schedule=lambda peak, steps: optax.linear_schedule(peak, 0, steps),
        loss=lambda logits, labels: optax.l2_loss(logits, labels).sum(1) / 100,
        metrics={"red": lambda logits, labels: labels[:, 2]},
        validation=0,
    )
    result = run(experiment, tmp_path)
    assert result.result["parameters"] == 192 * 3 + 3
    assert result.result["best_epoch"] == 5
    assert result.history[-1]["train_red"] == pytest.approx(1 / 3)
    assert result.history[-1]["learning_rate"] == pytest.approx(0.02 / 15, rel=1e-4)


def test_validation_uses_the_experiments_loss_and_a_schedule_gets_an_array(photos, tmp_path):
    changes = {
        "loss": lambda logits, labels: 7 + 0 * logits.sum(1),
        "schedule": lambda peak, steps: lambda step: peak * step.astype(jnp.float32),
    }
    (row,) = run(tiny_experiment(photos, model=LINEAR, epochs=1, **changes), tmp_path).history
    assert (row["validation_loss"], row["learning_rate"]) == pytest.approx((7, 0.04))


def test_finalize_may_not_hide_what_was_learned_in_the_model(photos, tmp_path):
    def scaled(model, variables):
        scale = float(variables["params"]["Dense_0"]["kernel"].max())
        return model.clone(activation=lambda x: scale * x), variables

    with pytest.raises(UserError, match="finalize gave another model"):
        run(tiny_experiment(photos, model=models.MLP, finalize=scaled), tmp_path)


@pytest.mark.slow
def test_without_jit_a_step_sees_real_values(photos, tmp_path):
    seen = []

    def spy(key, batch):
        if not isinstance(batch.images, jax.core.Tracer):
            seen.append(int(batch.weights.sum()))
        return batch

    with jax.disable_jit():
        run(tiny_experiment(photos, model=LINEAR, epochs=1, augment=spy), tmp_path)
    assert seen == [16, 16, 11]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 0}, "--epochs"),
        ({"validation": 1}, "--validation"),
        ({"learning_rate": float("nan")}, "--learning-rate"),
        ({"image_size": 0}, "--image-size"),
        ({"model": models.SimpleCNN(3)}, "without num_classes"),
        ({"optimizer": optax.adam(0.1)}, "function of the schedule"),
        ({"model": lambda num_classes: LINEAR(2)}, r"shape \(images, 3\)"),
        ({"model": lambda num_classes: nn.Dense(num_classes)}, r"\(images, \*, train\)"),
        ({"model": partial(Talkative, always_drops=True)}, "deterministic=not train"),
        ({"schedule": optax.cosine_decay_schedule(0.1, 9)}, "without calling it"),
        ({"schedule": optax.cosine_onecycle_schedule}, r"takes \(transition_steps, peak_value"),
        ({"schedule": partial(optax.linear_schedule, transition_steps=9)}, "end_value"),
        ({"loss": optax.softmax_cross_entropy_with_integer_labels}, "one-hot"),
        ({"model": models.LandmarkCNN}, "Raise --image-size"),
        ({"model": models.VGGLike, "image_size": 4}, "Raise --image-size"),
    ],
)
def test_mistakes_are_named_before_a_folder_is_made(photos, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        run(tiny_experiment(photos, **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
