from pathlib import Path

import numpy as np
import pytest
from helpers import noise

from imgcls_jax import ReadOptions, UserError
from imgcls_jax.data.formats import arrays as npz
from imgcls_jax.data.loading import load_dataset

X, Y = noise(4, 5, 6, 3), np.array([1, 0, 2, 1])


@pytest.fixture
def load(tmp_path):
    def load(reading=None, **arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return load_dataset(tmp_path / "data.npz", reading)

    return load


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": X, "labels": Y},
        {"x_train": X[:3], "y_train": Y[:3, None], "x_test": X[3:], "y_test": Y[3:, None]},
        {"X": (X / 255).astype(np.float16), "y": np.eye(3)[Y]},
        {
            "train_p": X[:3],
            "y": Y[:3],
            "dev_p": X[3:],
            "y_dev": Y[3:],
            "reading": ReadOptions("train_p"),
        },
        {"train_images": X.astype(float), "train_labels": Y.astype(float)},
        {"x": X.transpose(0, 3, 1, 2).astype(int), "y": Y.astype("S")},
        {
            "arr_0": X.reshape(4, -1),
            "arr_1": Y,
            "reading": ReadOptions("arr_0", "arr_1", (5, 6, 3)),
        },
    ],
)
def test_the_usual_forms(load, arrays):
    dataset = load(**arrays)
    np.testing.assert_array_equal(dataset.images(), X)
    np.testing.assert_array_equal(dataset.labels, Y)
    assert dataset.class_names == ("0", "1", "2")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X / 127.5 - 1, "y": Y}, "run from -1 to"),
        ({"x": X / 100, "y": Y}, "run from 0 to 2.5"),
        ({"x": X * 257.0, "y": Y}, "scale them"),
        ({"x": X * np.nan, "y": Y}, "nan"),
        ({"x_train": X / 255, "y_train": Y, "x_test": X, "y_test": Y}, "scale them alike"),
        ({"x": X, "y": Y[:3]}, "4 images for 3 labels"),
        ({"x": X, "y": Y / 2}, "whole numbers"),
        ({"x": X, "y": np.ones((4, 3))}, "one-hot"),
        ({"x": X.reshape(4, -1), "y": Y}, "--raw-shape"),
        ({"a": X, "b": Y}, "arrays are a, b"),
        ({"x": X, "y": np.array([{}] * 4)}, "Python objects"),
    ],
)
def test_bad_arrays_get_their_cause(load, arrays, message):
    with pytest.raises(UserError, match=message):
        load(**arrays)


def test_black_and_white_integers(load):
    np.testing.assert_array_equal(load(x=X // 128, y=Y).images(), X // 128 * 255)


def test_the_size_limit(load, monkeypatch):
    monkeypatch.setattr(npz, "MAX_BYTES", 100)
    with pytest.raises(UserError, match="unpacks to over"):
        load(x=X, y=Y)


def test_the_shipped_sample():
    sample = load_dataset("fashion_mnist_sample")
    assert sample.image_shape == (28, 28, 1)
    assert sample.class_names[::9] == ("T-shirt/top", "Ankle boot")
    assert np.bincount(sample.labels[sample.splits == "test"]).tolist() == [100] * 10
    assert (Path(npz.__file__).parents[1] / "fashion_mnist_sample.npz").stat().st_size < 3_000_000


def test_other_keys_do_not_get_the_decoded_copy_of_the_usual_ones(load, tmp_path):
    assert load(x=X, y=Y, coarse=Y // 2).labels.tolist() == [1, 0, 2, 1]
    coarse = load_dataset(tmp_path / "data.npz", ReadOptions(label_key="coarse"))
    assert coarse.labels.tolist() == [0, 0, 1, 0]
