"""Exporting a run, and starting from one."""

import json
import re
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import noise, python, tiny_experiment
from PIL import Image
from scipy.special import softmax

from imgcls_jax import UserError, export, open_run, predict, start_from
from imgcls_jax.cli import imgcls
from imgcls_jax.training.trainer import make_trainer

MANUAL = Path(__file__).parents[2] / "docs/exporting.md"


def test_an_export_predicts_the_same_without_this_package(finished, tmp_path):
    imgcls(["export", str(finished.folder), str(tmp_path / "exported")])
    small, large = noise(5, 8, 8, 3), noise(2, 30, 21, 3)
    np.savez(tmp_path / "images.npz", small, small[:1], large)
    Image.fromarray(noise(8, 8, 4)).save(tmp_path / "shoe.png")  # partly transparent
    example = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S)[1]
    script = f"""import sys; sys.modules["imgcls_jax"] = None\n{example}
batches = image[None], *np.load("images.npz").values()
print(json.dumps([model.call(weights, x).tolist() for x in batches]))"""
    done = python("-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    label, logits = done.stdout.splitlines()
    (shoe,), five, one, resized = json.loads(logits)
    (prediction,) = predict(finished, tmp_path / "shoe.png", top_k=3)
    assert label == prediction.labels[0]
    np.testing.assert_allclose(sorted(softmax(shoe))[::-1], prediction.confidences, atol=1e-5)
    np.testing.assert_allclose(five, finished.logits(small), atol=1e-4)
    np.testing.assert_allclose(one, five[:1], atol=1e-4)
    by_pillow = [Image.fromarray(x).resize((8, 8), Image.Resampling.BILINEAR) for x in large]
    np.testing.assert_allclose(resized, finished.logits(np.array(by_pillow)), atol=0.15)
    assert "cuda" in json.loads((tmp_path / "exported/model.json").read_text())["platforms"]
    with pytest.raises(UserError, match="already exists"):
        export(finished, tmp_path / "exported")


def test_a_run_of_format_1_exports(tmp_path):
    stored = open_run(Path(__file__).with_name("format_1"))
    about = export(stored, tmp_path)
    assert about["class_names"] == list(stored.class_names) and about["arguments"][-1] == "images"


@pytest.mark.slow
def test_starting_from_a_run_with_a_new_head(finished):
    def variables(**options):
        experiment = tiny_experiment("", initialise=partial(start_from, **options))
        trainer = make_trainer(experiment, noise(4, 8, 8, 3), np.arange(4), num_classes=4)
        return jax.device_get(trainer.initial_state().variables)

    with pytest.raises(UserError, match=r'add "Dense_1/\*" to new'):
        variables(run=finished.folder)
    started, stored = variables(run=finished.folder, new=("Dense_1/*",)), finished.variables
    head = started["params"].pop("Dense_1")
    assert head["kernel"].shape == (16, 4) and head["kernel"].any()
    body = {name: x for name, x in stored["params"].items() if name != "Dense_1"}
    np.testing.assert_equal(started, stored | {"params": body})
