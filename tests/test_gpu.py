"""Training on a GPU. The layer tests also run there, through the `each_device` fixture."""

import json
import os
from dataclasses import replace

import jax
import pytest
from helpers import python

from experiments.quickstart import experiment
from imgcls_jax import run

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def in_bfloat16(tmp_path_factory):
    return run(replace(experiment, precision="bfloat16"), tmp_path_factory.mktemp("gpu"))


def test_it_trains_there_with_float32_weights(in_bfloat16):
    assert jax.devices()[0].device_kind in in_bfloat16.config["device"]
    assert in_bfloat16.result["test_accuracy"] >= 0.83
    assert {leaf.dtype.name for leaf in jax.tree.leaves(in_bfloat16.variables)} == {"float32"}


def test_bfloat16_is_as_accurate_as_float32(in_bfloat16, tmp_path):
    exact = run(replace(experiment, precision="float32"), tmp_path).result["test_accuracy"]
    assert in_bfloat16.result["test_accuracy"] == pytest.approx(exact, abs=0.03)


def test_the_run_opens_on_a_cpu(in_bfloat16):
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = python("-m", "imgcls_jax", "evaluate", in_bfloat16.folder, "--json", env=on_cpu)
    loss = json.loads(done.stdout)["test_loss"]
    assert loss == pytest.approx(in_bfloat16.result["test_loss"], abs=1e-4)
