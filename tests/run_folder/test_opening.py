"""Opening run folders."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from imgcls_jax import Experiment, UserError, evaluate, models, open_run, run
from imgcls_jax.run_folder.reading import FORMAT_VERSION


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "run")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_of_each_format_scores_as_it_did(version):
    stored = open_run(Path(__file__).with_name(f"format_{version}"))
    assert stored.config["format_version"] == version
    evaluation = evaluate(stored)
    assert evaluation.loss == pytest.approx(stored.result["test_loss"], abs=1e-4)
    assert evaluation.accuracy == stored.result["test_accuracy"]
    assert len(stored.history) == 6


def test_opening_writes_nothing(copy):
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    evaluate(open_run(copy))
    assert before == {path: path.stat().st_mtime_ns for path in copy.rglob("*")}


def test_the_parent_folder_gets_a_hint(copy):
    with pytest.raises(UserError, match=f"Did you mean {copy}"):
        open_run(copy.parent)


def test_an_unknown_format_version(copy):
    (copy / "config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="version 99"):
        open_run(copy)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("checkpoints/*/weights/**/*", "checkpoint .* is damaged"),
        ("checkpoints/*/_CHECKPOINT_METADATA", "checkpoint .* is damaged"),
        ("graph.stablehlo", "--resume"),
        ("config.json", "damaged"),
        ("split.json", "damaged"),
    ],
)
def test_damage_is_named(copy, pattern, message):
    for path in copy.glob(pattern):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(UserError, match=message):
        evaluate(open_run(copy))


def test_one_flipped_bit_in_the_weights_is_noticed(copy):
    path = max(copy.glob("checkpoints/*/weights/**/d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match="is damaged"):
        open_run(copy)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_resumes_to_write_its_graph_anew(version, tmp_path, no_report):
    out = shutil.copytree(Path(__file__).with_name(f"format_{version}"), tmp_path / "run")
    for path in out.glob("graph.*"):
        path.unlink()
    model = partial(models.SimpleCNN, widths=(4, 4), hidden=16)
    settings = {"learning_rate": 0.01, "epochs": 6, "train_size": 200, "validation": 0.01}
    resumed = run(
        Experiment(data="fashion_mnist_sample", model=model, **settings), out, resume=True
    )
    assert evaluate(resumed).accuracy == resumed.result["test_accuracy"]


def test_scaled_pixels_are_refused(finished):
    with pytest.raises(UserError, match="uint8"):
        finished.logits(np.zeros((1, 8, 8, 3), np.float32))
