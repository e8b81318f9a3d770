import json
import re
import shutil
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from helpers import encode, noise, python, tiny_experiment, write, write_photos
from PIL import ExifTags, Image
from scipy.special import softmax

from imgcls_jax import UserError, export, open_run, predict, run
from imgcls_jax.cli import imgcls
from imgcls_jax.exporting.to_onnx import checked, runtime

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
def test_the_manuals_example_agrees_with_predict_without_jax(fit, photos, tmp_path, no_report):
    trained = run(tiny_experiment(photos, fit=fit, epochs=1), tmp_path / "run")
    export(trained, tmp_path / "exported", onnx=True)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    picture = Image.fromarray(noise(2, 4, 3)).resize((96, 48))
    sideways = write(tmp_path / "sideways.jpg", encode(picture, "JPEG", exif=exif))
    transparent = write(tmp_path / "shoe.png", encode(noise(10, 20, 4)))
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/exporting.md").read_text(), re.S)[0]
    script = f"""import sys; sys.modules.update(imgcls_jax=None, jax=None, onnx=None)\n{example}
print(json.dumps([[x, y.tolist()] for x, y in map(classify, ["sideways.jpg", "shoe.png"])]))"""
    done = python("-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    expected = predict(trained, sideways, transparent, top_k=3)
    for (label, logits), x in zip(json.loads(done.stdout.splitlines()[1]), expected, strict=True):
        assert label == x.labels[0]
        np.testing.assert_allclose(sorted(softmax(logits))[::-1], x.confidences, atol=1e-5)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run_of_each_format(version, tmp_path):
    stored = open_run(ROOT / f"tests/run_folder/format_{version}")
    figures = export(stored, tmp_path, onnx=True)["onnx"]
    assert figures["float32"]["accuracy"] == stored.result["test_accuracy"]
    images, session = (
        noise(7, *stored.image_shape),
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
    )
    (given,) = session.get_inputs()
    assert (given.type, given.shape) == ("tensor(uint8)", ["n", *stored.image_shape])
    np.testing.assert_allclose(
        session.run(None, {"images": images})[0], stored.logits(images), atol=1e-4
    )


@pytest.mark.slow
def test_int8_is_small_accurate_and_sees_only_training_images(
    tmp_path, monkeypatch, capsys, no_report
):
    experiment = tiny_experiment("fashion_mnist_sample", epochs=1, learning_rate=0.003)
    trained, quantise, seen = run(experiment, tmp_path / "run"), runtime.quantise, []

    def noting(path, images, shape):
        seen.extend(images.digests)
        quantise(path, images, shape)

    monkeypatch.setattr(runtime, "quantise", noting)
    imgcls(["export", str(trained.folder), str(tmp_path / "out"), "--int8"])
    assert len(seen) == 512 and set(seen) <= set(trained.record["train"])
    figures = json.loads((tmp_path / "out/model.json").read_text())["onnx"]
    assert (tmp_path / "out/model.onnx").stat().st_size < figures["float32"]["bytes"] / 3
    session, test = runtime.open_session(tmp_path / "out/model.onnx"), experiment.load_splits().test
    accuracy = np.mean(session.run(None, {"images": test.images()})[0].argmax(1) == test.labels)
    assert accuracy == pytest.approx(trained.result["test_accuracy"], abs=0.01)
    assert re.search(f"ONNX, int8 +{accuracy:.2%}", capsys.readouterr().out)
    assert "Ankle boot" in session.get_modelmeta().custom_metadata_map["class_names"]


def test_the_run_folder_is_enough_but_for_int8(tmp_path, no_report):
    photos = write_photos(tmp_path / "photos")
    trained = run(tiny_experiment(photos, epochs=1), tmp_path / "run")
    moved = shutil.move(photos, tmp_path / "moved")
    figures = export(trained, tmp_path / "a", onnx=True)["onnx"]["float32"]
    assert figures["accuracy"] is None and figures["largest_difference"] < 1e-4
    with pytest.raises(UserError, match=r"--int8 needs training images.*--data"):
        export(trained, tmp_path / "b", int8=True)
    assert export(trained, tmp_path / "b", int8=True, data=moved)["onnx"]["int8"]["accuracy"] > 0.5


class Sorting(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x, *, train):
        return nn.Dense(self.num_classes)(jnp.sort(x.reshape(len(x), -1)))


def test_a_failure_leaves_nothing(finished, photos, tmp_path, monkeypatch, no_report):
    sorting = run(tiny_experiment(photos, model=Sorting, epochs=1), tmp_path / "run")
    with pytest.raises(UserError, match="cannot be converted to ONNX"):
        export(sorting, tmp_path / "out", onnx=True)

    def spoil(logits):
        logits.type = "Neg"

    monkeypatch.setattr(checked, "fuse", spoil)
    with pytest.raises(UserError, match="differ from the run's"):
        export(finished, tmp_path / "out", onnx=True)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
