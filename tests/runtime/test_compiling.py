"""XLA's options for a CPU change no value, whatever follows a product."""

import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import noise, python

from imgcls_jax.inference.graph import export_graph, load_graph
from imgcls_jax.layers import direct
from imgcls_jax.runtime import compiling, devices
from imgcls_jax.training.fingerprint import _digest_of

FOLLOWERS = [
    lambda y, x, w: y + w,
    lambda y, x, w: w[0] + y,
    lambda y, x, w: y - w,
    lambda y, x, w: y * w,
    lambda y, x, w: 0.3 * y,
    lambda y, x, w: y + 1.5,
    lambda y, x, w: y + x,
    lambda y, x, w: x - y,
    lambda y, x, w: y + x[:1],
    lambda y, x, w: y + x[:, :1],
    lambda y, x, w: y + x[..., :1],
    lambda y, x, w: y + w[:, None],
    lambda y, x, w: y + x.mean((1, 2), keepdims=True),
    lambda y, x, w: y.swapaxes(1, 2),
    lambda y, x, w: y.swapaxes(2, 3),
    lambda y, x, w: nn.relu(y),
    lambda y, x, w: nn.relu6(4 * y),
    lambda y, x, w: jnp.clip(y, -1, 2),
    lambda y, x, w: jnp.maximum(y, 0.5),
    lambda y, x, w: nn.elu(y),
    lambda y, x, w: nn.elu(y, 0.5),
    lambda y, x, w: nn.gelu(y),
    lambda y, x, w: nn.gelu(y, approximate=False),
    lambda y, x, w: nn.silu(y),
    lambda y, x, w: nn.sigmoid(y),
    lambda y, x, w: jnp.tanh(y),
    lambda y, x, w: nn.softmax(y),
    lambda y, x, w: nn.softmax(y, axis=1),
    lambda y, x, w: nn.standardize(y, epsilon=0.1) * w + w,
]
LAYERS = [
    nn.Dense(32),
    nn.Conv(32, (1, 1), use_bias=False),
    nn.Conv(32, (3, 3)),
    nn.Conv(32, (3, 2), use_bias=False),
    nn.Conv(32, (3, 3), kernel_dilation=2),
    nn.Conv(32, (3, 3), feature_group_count=4),
    nn.Conv(32, (3, 3), feature_group_count=32),
    nn.Conv(32, (3,)),
    nn.ConvTranspose(32, (3, 3)),
]


@pytest.mark.parametrize("seed", range(len(LAYERS)))
def test_a_random_model_gives_the_same_values_and_gradients(seed):
    random, layer = np.random.default_rng(seed), LAYERS[seed % len(LAYERS)]
    # All sides are equal, so that a value which is broadcast along the wrong axis still fits.
    x, w = random.normal(size=(4, 32, 32, 32)).astype("f"), random.normal(size=32).astype("f")
    shapes = jax.eval_shape(layer.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: random.normal(0, 0.1, leaf.shape).astype("f"), shapes)
    chains = random.integers(len(FOLLOWERS), size=(2, 3))

    def model(variables, x, w):
        for chain in chains:
            y = layer.apply(variables, x)
            for number in chain:
                y = FOLLOWERS[number](y, x, w)
            x = y
        return x

    def everything(*inputs):
        y, pull_back = jax.vjp(model, *inputs)
        return pull_back(jnp.cos(y))

    # Without its gradient, more of a model is joined.
    for function in (model, everything):
        ours = compiling.jit(function)
        pairs = (jax.tree.leaves(f(variables, x, w)) for f in (ours, jax.jit(function)))
        for found, expected in zip(*pairs, strict=True):
            tolerance = 1e-4 if function is model else 1e-2  # ReLU's gradient jumps at 0
            assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected) + 1e-3


def with_a_bias_for_each_column(x, kernel, bias):
    y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=direct.AXES)
    return y + bias[:, None]


def silu_gradient(x, kernel, bias):
    return jax.grad(lambda x: nn.silu(x @ kernel[0, 0]).sum())(x)


def in_a_loop(x, kernel, bias):
    return jax.lax.map(lambda x: jax.jit(silu_gradient)(x, kernel, bias), x[None])[0]


def exported(*inputs):
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
    return jax.export.export(jax.jit(silu_gradient))(*shapes).call(*inputs)


def ragged(x, kernel, bias):
    def loss(x):
        y = jax.lax.ragged_dot(x.reshape(-1, 32), kernel[0], jnp.array([6000, 4000, 6384]))
        return nn.silu(y).sum()

    return jax.grad(loss)(x)


@pytest.mark.parametrize(
    "function", [with_a_bias_for_each_column, silu_gradient, in_a_loop, exported, ragged]
)
def test_what_xla_gets_wrong_without_barriers(function):
    random = np.random.default_rng(0)
    inputs = [random.normal(size=x).astype("f") for x in ((16, 32, 32, 32), (3, 3, 32, 32), 32)]
    np.testing.assert_allclose(compiling.jit(function)(*inputs), function(*inputs), atol=1e-3)


class ColumnBias(nn.Module):
    @nn.compact
    def __call__(self, images, *, train):
        bias = self.param("bias", nn.initializers.normal(1), (16,))
        return (nn.Conv(16, (3, 3), use_bias=False)(images) + bias[:, None])[:, 0, :, 0]


def test_a_stored_graph_gets_its_barriers_too():
    model, images = ColumnBias(), noise(4, 16, 16, 3)
    variables = model.init(jax.random.key(0), images / 255, train=False)
    forward = load_graph(export_graph(model, variables, (16, 16, 3), (0, 1)))
    expected = model.apply(variables, images / 255, train=False)
    np.testing.assert_allclose(forward(variables, images), expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_convolutions_of_random_shapes_give_the_same_values_and_gradients(seed):
    random = np.random.default_rng(seed)

    def pick(low, high, count=None):
        return np.asarray(random.integers(low, high + 1, count)).tolist()

    def draw():
        sides, groups = pick(1, 3), random.choice([1, 1, 2, 5]).item()
        inputs, outputs = groups * pick(1, 9), groups * pick(1, 9)
        layer = nn.Conv(
            outputs,
            pick(1, 3, sides),
            pick(1, 3, sides),
            [tuple(pick(-1, 3, 2)) for _ in range(sides)],
            input_dilation=pick(1, 2, sides) if random.random() < 0.2 else 1,
            kernel_dilation=pick(1, 2, sides),
            feature_group_count=groups,
        )
        x = random.normal(size=(pick(1, 3), *pick(7, 10, sides), inputs)).astype("f")
        shapes = jax.eval_shape(layer.init, jax.random.key(0), x)
        return layer, (jax.tree.map(lambda a: random.normal(size=a.shape).astype("f"), shapes), x)

    layers, inputs = zip(*(draw() for _ in range(8)), strict=True)

    def everything(inputs):
        results = [jax.vjp(layer.apply, *x) for layer, x in zip(layers, inputs, strict=True)]
        return [(y, pull_back(jnp.cos(y))) for y, pull_back in results]

    pairs = (jax.tree.leaves(jit(everything)(inputs)) for jit in (compiling.jit, jax.jit))
    for found, expected in zip(*pairs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_code_that_was_cached_on_one_core_does_not_crash_a_process_with_more(tmp_path):
    script = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, numpy as np
from imgcls_jax.runtime import compiling
jax.config.update("jax_compilation_cache_dir", sys.argv[2])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
layout = "NHWC", "HWIO", "NHWC"
convolve = lambda x, w: jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout)
print(compiling.jit(convolve)(np.ones((64, 32, 32, 3), "f"), np.ones((3, 3, 3, 40), "f")).max())
"""
    for cores in (1, 2):
        done = python("-c", script, cores, tmp_path)
        assert done.stdout.strip() == "27.0", done.stderr


def test_a_step_with_a_teacher_has_the_same_fingerprint_on_every_machine(monkeypatch):
    def digest():
        teacher = compiling.jit(lambda x: jnp.tanh(x @ x))
        return _digest_of(False, lambda x: 2 * teacher(x), np.ones((4, 4), "f"))

    here = digest()
    monkeypatch.setenv("NPROC", "7")
    assert digest() == here
    monkeypatch.setattr(devices, "cpu_has", lambda _: False)
    assert digest() == here
