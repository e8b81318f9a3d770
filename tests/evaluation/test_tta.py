import numpy as np
import pytest
import scipy.ndimage
import scipy.special
from helpers import noise, tiny_experiment

from imgcls_jax import evaluate, open_run, predict, run
from imgcls_jax.evaluation.tta import tta_logits


def pixels(images):
    return np.asarray(images, float).reshape(len(images), -1)


@pytest.mark.parametrize(
    ("tta", "shifts"), [("flip", {0: 1.0}), ("flip_and_shift", {0: 0.5, 1: 0.25, -1: 0.25})]
)
def test_views(tta, shifts):
    images = noise(3, 5, 4, 2)
    mean = sum(
        weight * scipy.ndimage.shift(images, (0, shift, shift, 0), order=0, mode="mirror")
        for shift, weight in shifts.items()
    )
    expected = pixels(mean + mean[:, :, ::-1]) / 2
    np.testing.assert_allclose(tta_logits(pixels, tta, images), expected)


@pytest.mark.slow
def test_a_run_reports_both_accuracies_from_its_folder(finished, tmp_path, no_report):
    assert "test_accuracy_tta" not in finished.result
    experiment = tiny_experiment("fashion_mnist_sample", epochs=1, train_size=300, tta="flip")
    result = run(experiment, tmp_path / "run").result
    stored = open_run(tmp_path / "run")
    evaluation = evaluate(stored)
    images, labels = evaluation.dataset.images(), evaluation.dataset.labels
    plain = stored.logits(images)
    both = (plain + stored.logits(images[:, :, ::-1])) / 2
    assert result["test_accuracy"] == np.mean(plain.argmax(1) == labels)
    assert result["test_accuracy_tta"] == np.mean(both.argmax(1) == labels)
    assert result["test_accuracy"] != result["test_accuracy_tta"] == evaluation.accuracy_tta
    assert evaluate(stored, tta="off").accuracy_tta is None
    assert evaluate(finished, tta="flip").accuracy_tta is not None

    np.savez(tmp_path / "new.npz", x=images[:5], y=labels[:5])
    confidences = [x.confidences[0] for x in predict(stored, tmp_path / "new.npz", tta="flip")]
    np.testing.assert_allclose(confidences, scipy.special.softmax(both[:5], 1).max(1), rtol=1e-4)
