"""TinyNet's budget, and its folding."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import noise, tiny_experiment

from experiments.cifar10_tiny import experiment
from imgcls_jax import UserError, evaluate, models, run
from imgcls_jax.evaluation.score import count_parameters


@pytest.mark.parametrize(
    ("shape", "classes"),
    [((32, 32, 3), 10), ((28, 28, 1), 10), ((32, 32, 3), 100), ((9, 8, 3), 2), ((64, 64, 3), 1000)],
)
def test_it_nearly_fills_the_budget_and_never_passes_it(shape, classes):
    folded = models.TinyNet(classes, folded=True)
    initialise = partial(folded.init, train=False)
    variables = jax.eval_shape(initialise, jax.random.key(0), jnp.ones((1, *shape)))
    assert 31_700 < count_parameters(variables) <= 32_768


def test_too_many_classes_are_refused():
    with pytest.raises(UserError, match="too few"):
        models.TinyNet(5000).init(jax.random.key(0), jnp.ones((1, 8, 8, 3)), train=False)


@pytest.mark.slow
def test_the_saved_model_gives_the_trained_ones_logits(photos, tmp_path, no_report):
    model, trained = partial(models.TinyNet, numbers=900, width=4, hidden=4, depths=(1, 2)), []

    def fold(model, variables):
        trained[:] = [jax.device_get(variables)]
        return experiment.finalize(model, variables)

    parts = {name: getattr(experiment, name) for name in ("optimizer", "augment", "loss")}
    changes = {"model": model, "finalize": fold, "validation": 0, "learning_rate": 0.3}
    finished = run(tiny_experiment(photos, **parts, **changes), tmp_path)
    assert list(finished.variables) == ["params"] and evaluate(finished).parameters <= 900
    images = noise(6, 8, 8, 3)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(partial(model(3).apply, train=False))(trained[0], images / 255)
    np.testing.assert_allclose(finished.logits(images), expected, rtol=1e-3, atol=1e-3)
    assert np.ptp(expected, axis=0).min() > 0.01
