"""Stretching, cropping and padding, alike in training, prediction and the export."""

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import encode, noise, tiny_experiment, write
from PIL import Image
from scipy.special import softmax

from imgcls_jax import UserError, evaluate, export, open_run, predict, run
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.inference.fitting import fitted

FITS = ("stretch", "crop", "pad")


def smooth(height, width):
    return np.asarray(Image.fromarray(noise(5, 5, 3)).resize((width, height), Image.BICUBIC))


def decoded(pixels, size, fit, folder):
    write(folder / "a" / "1.png", encode(pixels))
    return load_dataset(folder, size=size, fit=fit).images()[0]


def test_a_crop_takes_the_middle_and_padding_keeps_everything(tmp_path):
    wide = noise(4, 12, 3)
    np.testing.assert_array_equal(decoded(wide, (4, 4), "crop", tmp_path), wide[:, 4:8])
    padded = np.pad(wide, ((3, 3), (0, 0), (0, 0)))
    np.testing.assert_array_equal(decoded(wide, (10, 12), "pad", tmp_path), padded)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("sides", [(60, 91), (77, 30), (9, 7), (1, 200)])
def test_the_device_resizes_as_pillow_does(fit, sides, tmp_path):
    pixels = smooth(*sides)
    ours = fitted(pixels[None].astype(np.float32), (16, 24, 3), fit)[0]
    assert np.abs(ours.astype(int) - decoded(pixels, (16, 24), fit, tmp_path)).max() <= 1


@pytest.mark.parametrize("fit", FITS[1:])
@pytest.mark.slow
def test_a_run_repeats_its_fit(fit, photos, tmp_path, no_report):
    experiment = tiny_experiment(photos, image_height=6, image_width=10, fit=fit, epochs=2)
    result = run(experiment, tmp_path / "run").result
    stored, pixels = open_run(tmp_path / "run"), smooth(50, 21)
    assert stored.image_shape == (6, 10, 3) and evaluate(stored).loss == result["test_loss"]
    expected = stored.logits(decoded(pixels, (6, 10), fit, tmp_path / "new")[None])
    (prediction,) = predict(stored, tmp_path / "new")
    assert prediction.confidences[0] == pytest.approx(softmax(expected).max(), abs=1e-5)
    np.testing.assert_allclose(stored.classify(pixels[None]), expected, atol=0.02)
    export(stored, out := tmp_path / "out")
    exported = jax.export.deserialize(bytearray((out / "model.jaxexport").read_bytes()))
    weights = safetensors.numpy.load_file(out / "weights.safetensors")
    np.testing.assert_allclose(exported.call(weights, pixels[None]), expected, atol=0.02)


def test_a_height_needs_a_width(photos):
    with pytest.raises(UserError, match="both --image-height and --image-width"):
        tiny_experiment(photos, image_height=6).load_splits()
