"""A result belongs to its weights, and a stored run to its images."""

import json
import shutil
from dataclasses import replace

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import encode, noise, stop_at, tiny_experiment, write, write_photos

from imgcls_jax import UserError, compare, comparison_text, evaluate, open_run, run
from imgcls_jax.cli import imgcls

pytestmark = pytest.mark.usefixtures("no_report")


def test_a_run_that_lost_its_checkpoints_gets_a_new_result(finished, photos, tmp_path):
    out = shutil.copytree(finished.folder, tmp_path / "run")
    shutil.rmtree(out / "checkpoints")
    stale = finished.result | {"test_accuracy": 0.125, "total_seconds": 1e6}
    (out / "result.json").write_text(json.dumps(stale))
    again = run(tiny_experiment(photos), out, resume=True)
    assert again.result["test_accuracy"] == evaluate(again).accuracy
    assert again.result["total_seconds"] < 1e6


def test_a_run_that_lost_its_config_is_not_split_anew(finished, photos, tmp_path):
    out = shutil.copytree(finished.folder, tmp_path / "run")
    (out / "config.json").unlink()
    with pytest.raises(UserError, match=r"has checkpoints, but no config\.json"):
        run(tiny_experiment(photos, seed=1), out, resume=True)
    assert json.loads((out / "split.json").read_text()) == finished.record


class Normalised(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, *, train):
        x = nn.Dense(4)(images.mean((1, 2)))
        return nn.Dense(self.num_classes)(nn.BatchNorm(use_running_average=not train)(x))


@pytest.mark.parametrize("size", [1, 8])
def test_a_batch_norm_that_would_see_one_value_is_refused(photos, tmp_path, size):
    experiment = tiny_experiment(photos, model=Normalised, batch_size=size, accumulate=size)
    with pytest.raises(UserError, match="BatchNorm_0 would see only one value"):
        run(experiment, tmp_path)


def test_a_resume_sees_an_edit_deep_in_an_array_and_allows_new_names(photos, tmp_path, monkeypatch):
    def tinted(tint):
        return lambda key, batch: batch.replace(
            images=batch.images * jnp.asarray(tint)[batch.indices, None, None, None]
        )

    def renamed(logits, labels):
        return optax.softmax_cross_entropy(logits, labels)

    tint = np.linspace(0.9, 1, 1000, dtype=np.float32)
    experiment = tiny_experiment(photos, model=Normalised, augment=tinted(tint))
    stop_at(4, experiment, tmp_path, monkeypatch)
    edited = tint.copy()
    edited[500] = 0
    with pytest.raises(UserError, match="code of the augmentation has changed"):
        run(replace(experiment, augment=tinted(edited)), tmp_path, resume=True)
    again = replace(experiment, model=type("Renamed", (Normalised,), {}), loss=renamed)
    assert len(run(again, tmp_path, resume=True).history) == 5


@pytest.mark.parametrize("name", ["back\\slash", " leading space", "=formula"])
def test_leave_out_finds_the_audits_own_rows(tmp_path, name):
    data = write_photos(tmp_path / "data", colours={name: (9, 9, 9), "red": (200, 40, 40)})
    write(data / name / f"{name}.png", encode(noise(8, 8, 3))[:60])
    imgcls(["audit", str(data), "--out", str(tmp_path / "audit")])
    splits = tiny_experiment(data, leave_out=str(tmp_path / "audit/leave_out.csv")).load_splits()
    assert not splits.train.problems


def test_runs_with_different_test_sets_are_ranked_apart(finished, tmp_path):
    other = run(tiny_experiment(write_photos(tmp_path / "a", seed=1), epochs=1), tmp_path / "run")
    result = compare(finished.folder, other.folder)
    assert [(x["test_set"], x["rank"], x["p_value"]) for x in result["groups"]] == [
        (1, 1, None),
        (2, 1, None),
    ]
    assert "behind" not in comparison_text(result)


def test_a_resume_keeps_its_images_after_they_were_renamed(photos, finished, tmp_path, monkeypatch):
    data, out = shutil.copytree(photos, tmp_path / "data"), tmp_path / "run"
    stop_at(4, tiny_experiment(data), out, monkeypatch)
    for number, path in enumerate(sorted(data.glob("*/*"), reverse=True)):
        path.rename(path.with_stem(f"renamed {number}"))
    run(tiny_experiment(data), out, resume=True)
    assert open_run(out).result["test_loss"] == pytest.approx(
        finished.result["test_loss"], rel=0.05
    )
