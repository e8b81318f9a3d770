"""Opening run folders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from imgcls_jax import UserError, evaluate, open_run


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "run")


def test_a_stored_run_of_format_1_scores_as_it_did():
    stored = open_run(Path(__file__).with_name("format_1"))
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
        ("graph.jaxexport", "--resume"),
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


def test_scaled_pixels_are_refused(finished):
    with pytest.raises(UserError, match="uint8"):
        finished.logits(np.zeros((1, 8, 8, 3), np.float32))
