"""`imgcls train`, and the linear probe behind it."""

import json
import shutil
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from helpers import python, stop_at, without_times, write_photos
from timm_weights import write_member

from imgcls_jax import Experiment, UserError, evaluate, models, open_run, run
from imgcls_jax.cli import imgcls
from imgcls_jax.training import linear_probe


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return write_member(tmp_path_factory.mktemp("it's a network"), "vit_tiny_patch16_224")


@pytest.fixture
def probe(photos, network):
    model = partial(models.pretrained, network)
    return Experiment(
        data=str(photos),
        model=model,
        frozen=("backbone/*",),
        epochs=3,
        batch_size=16,
        learning_rate=0.05,
    )


@pytest.mark.slow
def test_the_script_in_the_run_repeats_it(photos, network, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(photos.parent)
    comment = 'x"),\n)\nimport os # "timm/NAME" \\'
    flags = ["--epochs", "2", photos.name, "--model", str(network), "--skip-bad", "--json"]
    imgcls(["train", *flags, "--comment", comment, "--out", str(tmp_path / "first")])
    first = open_run(tmp_path / "first")
    assert json.loads(capsys.readouterr().out)["test_accuracy"] == 1
    assert (first.image_shape, first.fit) == ((32, 48, 3), "crop")
    assert first.config["pretrained"]["licence"] == "apache-2.0"
    done = python(first.folder / "script.py", "--out", "again", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    again = open_run(tmp_path / "again")
    assert without_times(again.history) == without_times(first.history)
    assert again.config["settings"] == first.config["settings"]
    assert again.config["settings"]["comment"] == comment


@pytest.mark.slow
def test_finetuning_changes_late_layers_most(photos, network, tmp_path, no_report):
    flags = ["--model", str(network), "--finetune", "--batch-size", "8"]
    imgcls(["train", str(photos), *flags, "--out", str(tmp_path)])
    finished, images = open_run(tmp_path), np.zeros((1, 32, 48, 3), np.float32)
    start = models.pretrained(network, 3).init(jax.random.key(0), images, train=False)
    moved = jax.tree.map(lambda a, b: np.abs(a - b).mean(), finished.variables, start)
    body = moved["params"]["backbone"]
    first, last = (body[f"blocks_{i}"]["mlp_fc1"]["kernel"] for i in (0, 1))
    assert 0 < body["patch_embed_proj"]["kernel"] < first < last
    assert finished.result["test_accuracy"] == 1
    assert (
        "only 12 test images, the accuracy on new images may be anywhere from 76% to 100%"
        in (tmp_path / "log.txt").read_text()
    )


@pytest.mark.usefixtures("each_route", "no_report")
@pytest.mark.slow
def test_a_probe_validates_what_its_stored_graph_computes(probe, tmp_path):
    finished, validation = run(probe, tmp_path), probe.load_splits().validation
    logits = finished.logits(validation.images())
    losses = -jax.nn.log_softmax(logits)[np.arange(len(logits)), validation.labels]
    assert finished.best["validation_loss"] == pytest.approx(float(losses.mean()), abs=1e-4)
    assert finished.best["validation_loss"] < 0.9 * np.log(3)


@pytest.mark.slow
def test_features_are_computed_once_for_all_seeds(probe, network, tmp_path, monkeypatch, no_report):
    seen, load = [], linear_probe.load_embedder

    def counting(graph):
        embed = load(graph)
        return lambda weights, batch: seen.extend(batch) or embed(weights, batch)

    monkeypatch.setattr(linear_probe, "load_embedder", counting)
    probe = replace(probe, data=str(write_photos(tmp_path / "photos", seed=5)))
    for seed in (0, 1):
        run(replace(probe, seed=seed), tmp_path / f"{seed}")
    assert len(seen) < 2 * len({x.tobytes() for x in seen}) == 2 * 48

    seen.clear()  # other weights need other features
    other = write_member(tmp_path / "other", "deit_tiny_distilled_patch16_224")
    run(replace(probe, model=partial(models.pretrained, other)), tmp_path / "2")
    assert seen


@pytest.mark.slow
def test_a_probe_resumes_exactly_and_outlives_its_source(
    probe, network, tmp_path, monkeypatch, no_report
):
    copy = shutil.copytree(network, tmp_path / "copy")
    probe = replace(probe, model=partial(models.pretrained, copy))
    unbroken = run(probe, tmp_path / "unbroken")
    stop_at(4, probe, tmp_path / "stopped", monkeypatch)
    resumed = run(probe, tmp_path / "stopped", resume=True)
    assert without_times(resumed.history) == without_times(unbroken.history)
    shutil.rmtree(copy)
    assert evaluate(open_run(resumed.folder)).loss == unbroken.result["test_loss"]


def test_pixels_that_would_be_normalised_twice_are_refused(probe):
    with pytest.raises(UserError, match="Remove pixel_range"):
        run(replace(probe, pixel_range=(-1, 1)))


def test_the_help_has_the_chosen_recipes_defaults_and_data_takes_no_flag(capsys):
    for flags, rate in (([], "0.015"), (["--finetune"], "5e-05")):
        with pytest.raises(SystemExit):
            imgcls(["train", *flags, "--help"])
        assert rate in capsys.readouterr().out
    with pytest.raises(SystemExit):
        imgcls(["train", "--data", "photos"])
    assert "imgcls train DATA" in capsys.readouterr().err
