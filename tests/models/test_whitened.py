from dataclasses import replace
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from helpers import noise

from experiments import cifar10_quick
from imgcls_jax import models, run
from imgcls_jax.models.initializers import identity_first


@pytest.mark.parametrize("channels", [1, 3])
def test_whitened_outputs_are_uncorrelated_with_variance_one(channels):
    images = noise(40, 9, 9, channels).cumsum(axis=2) / 2000  # neighbours are alike
    model = models.WhitenedCNN(2, widths=(4,))
    variables = jax.eval_shape(partial(model.init, train=False), jax.random.key(0), images)
    layer = {"params": models.whiten(variables, images)["params"]["whiten"]}
    outputs = nn.Conv(8 * channels, (2, 2), padding="VALID", precision="highest").apply(
        layer, images
    )
    positive, negative = np.split(np.reshape(outputs, (-1, 8 * channels)), 2, axis=1)
    np.testing.assert_allclose(np.cov(positive, rowvar=False), np.eye(4 * channels), atol=0.05)
    np.testing.assert_allclose(positive.mean(0), 0, atol=1e-3)
    np.testing.assert_allclose(negative, -positive, atol=1e-4)


@pytest.mark.parametrize("outputs", [2, 3, 5])
def test_identity_first_copies_its_inputs(outputs):
    x = noise(2, 4, 4, 3).astype(np.float32)
    conv = nn.Conv(outputs, (3, 3), kernel_init=identity_first, precision="highest")
    y, _ = jax.jit(conv.init_with_output)(jax.random.key(0), x)
    np.testing.assert_allclose(y[..., :3], x[..., :outputs], atol=1e-4)
    assert np.all(y[..., 3:] != 0)


@pytest.mark.slow
def test_the_quick_recipe_learns_real_images(no_report):
    changes = {"data": "fashion_mnist_sample", "batch_size": 100, "epochs": 2}
    assert run(replace(cifar10_quick.experiment, **changes)).result["test_accuracy"] > 0.83
