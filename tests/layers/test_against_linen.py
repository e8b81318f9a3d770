"""Each tuned layer gives linen's values, gradients and variables."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from imgcls_jax import layers
from imgcls_jax.layers import mode, slicing, winograd
from imgcls_jax.training.routes import is_fast_in_a_loop

pytestmark = pytest.mark.usefixtures("each_device")


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def value_and_gradients(function, *inputs):
    @jax.jit
    def both(*inputs):
        output, pull_back = jax.vjp(function, *inputs)
        return output, pull_back(normal(*output.shape, seed=1))

    return both(*inputs)


def assert_close(ours, theirs, tolerance=2e-5):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(1, np.abs(b).max()))


def random_variables(module, x):
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    return jax.tree.map(lambda leaf: normal(*leaf.shape, seed=leaf.size), shapes)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 7, 9, 1), {"features": 8, "kernel_size": (3, 3)}),
        ((2, 7, 9, 6), {"features": 5, "kernel_size": (3, 3)}),
        ((1, 8, 5, 6), {"features": 4, "kernel_size": (3, 3), "padding": "VALID"}),
        ((3, 6, 7, 5), {"features": 3, "kernel_size": (2, 4), "use_bias": False}),
        ((2, 6, 7, 5), {"features": 3, "kernel_size": (5, 1), "padding": ((3, 0), (1, 2))}),
        ((2, 6, 7, 5), {"features": 3, "kernel_size": (3, 2), "padding": ((4, -1), (-1, 3))}),
        ((2, 1, 1, 4), {"features": 4, "kernel_size": (3, 3)}),
        ((2, 5, 5, 4), {"features": 6, "kernel_size": (1, 1)}),
        ((2, 6, 7, 4), {"features": 3, "kernel_size": (3, 3), "padding": "CIRCULAR"}),
        ((2, 9, 8, 3), {"features": 4, "kernel_size": (3, 3), "strides": 2}),
        ((2, 9, 8, 6), {"features": 4, "kernel_size": (3, 3), "strides": (2, 3), "padding": 2}),
        ((2, 9, 7, 3), {"features": 4, "kernel_size": (2, 2), "strides": 2, "padding": "VALID"}),
        ((2, 8, 8, 3), {"features": 4, "kernel_size": (1, 1), "strides": 2}),
        ((2, 9, 8, 3), {"features": 4, "kernel_size": (3, 3), "kernel_dilation": 2}),
        ((2, 7, 6, 4), {"features": 4, "kernel_size": (3, 5), "feature_group_count": 4}),
        (
            (2, 7, 6, 4),
            {"features": 4, "kernel_size": (3, 3), "feature_group_count": 4, "strides": 2},
        ),
        ((2, 7, 6, 4), {"features": 8, "kernel_size": (3, 3), "feature_group_count": 2}),
        ((2, 9, 3), {"features": 4, "kernel_size": (3,)}),
        ((7, 6, 3), {"features": 4, "kernel_size": (3, 3)}),
    ],
)
def test_conv(shape, options):
    ours, theirs, x = layers.Conv(**options), nn.Conv(**options), normal(*shape)
    variables = random_variables(theirs, x)
    assert_close(
        value_and_gradients(ours.apply, variables, x),
        value_and_gradients(theirs.apply, variables, x),
    )


@pytest.mark.parametrize("batch", [5, 12])
@pytest.mark.parametrize("inputs", [1, 6])
def test_conv_in_slices(batch, inputs, monkeypatch):
    monkeypatch.setattr(slicing, "ELEMENTS_PER_SLICE", 200 * inputs)
    test_conv((batch, 3, 4, inputs), {"features": 9, "kernel_size": (3, 3)})


@pytest.mark.parametrize(
    ("shape", "padding", "numbers_a_slice"),
    [
        ((2, 8, 8, 5), "SAME", 2**22),
        ((1, 1, 2, 5), "SAME", 2**22),
        ((3, 7, 13, 2), "VALID", 2**22),
        ((2, 6, 9, 5), ((3, -1), (0, 2)), 2**22),
        ((6, 5, 6, 5), "SAME", 1000),
    ],
)
@pytest.mark.parametrize("suitability", [10, 99], ids=["for the gradients", "for all"])
def test_winograd_conv(shape, padding, numbers_a_slice, suitability, monkeypatch):
    monkeypatch.setattr(winograd, "suitability", lambda *_: suitability)
    monkeypatch.setattr(slicing, "ELEMENTS_PER_SLICE", numbers_a_slice)
    test_conv(shape, {"features": 3, "kernel_size": (3, 3), "padding": padding})


@pytest.mark.parametrize("suitability", [10, 99], ids=["for the gradients", "for all"])
def test_winograds_gradient_can_be_mapped_and_differentiated(suitability, monkeypatch):
    monkeypatch.setattr(winograd, "suitability", lambda *_: suitability)
    x = normal(2, 1, 5, 6, 3)
    variables = random_variables(nn.Conv(2, (3, 3)), x[0])

    def penalties(module, variables, x):
        slope = jax.grad(lambda x: jnp.sin(module.apply(variables, x) / 4).sum())
        return jax.vmap(slope)(x) ** 2

    modules = layers.Conv(2, (3, 3)), nn.Conv(2, (3, 3))
    assert_close(*(value_and_gradients(partial(penalties, m), variables, x) for m in modules))


def test_a_wide_conv_takes_winograds_route_in_float32_only():
    shape, options = (4, 8, 8, 64), {"features": 64, "kernel_size": (3, 3)}
    test_conv(shape, options)
    module, x = layers.Conv(**options), normal(*shape)
    for rounded in (False, True):
        with mode.bfloat16_products(rounded):
            program = str(jax.make_jaxpr(module.apply)(random_variables(module, x), x))
        assert ("[36,16,64]" in program) == (mode.is_tuned_for_cpu() and not rounded)


@pytest.mark.parametrize("inputs", [2, 16])
def test_conv_with_bfloat16_products_differs_only_by_rounding(inputs):
    ours, theirs, x = layers.Conv(8, (3, 3)), nn.Conv(8, (3, 3)), normal(2, 7, 7, inputs)
    variables = random_variables(theirs, x)
    with mode.bfloat16_products():
        rounded = value_and_gradients(ours.apply, variables, x)
    assert_close(rounded, value_and_gradients(theirs.apply, variables, x), tolerance=1e-2)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(rounded)} == {"float32"}


@pytest.mark.parametrize("shape", [(5, 600), (1, 600), (5, 7), (2, 3, 600), (2, 3, 2, 7)])
def test_dense_with_bfloat16_products_differs_only_by_rounding(shape):
    ours, theirs, x = layers.Dense(500), nn.Dense(500), normal(*shape)
    variables = random_variables(theirs, x)
    expected = value_and_gradients(theirs.apply, variables, x)
    assert_close(value_and_gradients(ours.apply, variables, x), expected)
    with mode.bfloat16_products():
        assert_close(value_and_gradients(ours.apply, variables, x), expected, tolerance=1e-2)


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(
    ("shape", "window", "strides", "padding"),
    [
        ((2, 8, 6, 3), (2, 2), (2, 2), "VALID"),
        ((2, 7, 9, 3), (2, 2), (2, 2), "VALID"),
        ((1, 7, 9, 2), (3, 2), (3, 2), "VALID"),
        ((2, 7, 7, 2), (3, 3), (2, 2), "SAME"),
        ((2, 5, 5, 2), (2, 2), None, "VALID"),
        ((2, 8, 7, 2), (3, 3), (2, 2), ((1, 1), (1, 1))),
        ((2, 7, 7, 2), (2, 2), (2, 2), "SAME"),
        ((2, 9, 8, 2), (2, 1), (3, 2), "VALID"),
        ((2, 9, 8, 2), (5, 5), (2, 2), "VALID"),
    ],
)
def test_max_pool(shape, window, strides, padding, ties):
    x = jnp.round(normal(*shape)) if ties else normal(*shape)
    options = {"window_shape": window, "strides": strides, "padding": padding}
    assert_close(
        value_and_gradients(partial(layers.max_pool, **options), x),
        value_and_gradients(partial(nn.max_pool, **options), x),
    )


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4, 5, 3, 6), {}),
        ((7, 5), {"momentum": 0.5, "epsilon": 0.1}),
        ((3, 2, 2, 4), {"use_scale": False}),
        ((3, 2, 2, 4), {"use_bias": False}),
        ((3, 4, 2, 2), {"axis": 1}),
        ((3, 2, 2, 4), {"use_running_average": True}),
    ],
)
def test_batch_norm(shape, options):
    options = {"use_running_average": False} | options
    x = 2 * normal(*shape) + 3
    variables = jax.tree.map(jnp.abs, random_variables(nn.BatchNorm(**options), x))

    def results(module):
        def apply(params, x):
            return module.apply(variables | {"params": params}, x, mutable=["batch_stats"])

        gradients = value_and_gradients(lambda *a: apply(*a)[0], variables["params"], x)
        return gradients, jax.jit(apply)(variables["params"], x)[1]

    assert_close(results(layers.BatchNorm(**options)), results(nn.BatchNorm(**options)))


class Stack(nn.Module):
    library: object

    @nn.compact
    def __call__(self, x):
        x = self.library.BatchNorm(use_running_average=False)(self.library.Conv(4, (3, 3))(x))
        return self.library.max_pool(x, (2, 2), (2, 2))


def test_names_and_starting_values_are_linens():
    ours, theirs = (
        jax.jit(Stack(library).init)(jax.random.key(0), normal(1, 4, 4, 2))
        for library in (layers, nn)
    )
    assert_close(ours, theirs, tolerance=0)


def test_plain_gives_linens_own_computation():
    x = normal(2, 4, 4, 2)
    variables = random_variables(Stack(nn), x)

    def program(library):
        return jax.make_jaxpr(partial(Stack(library).apply, mutable=True))(variables, x)

    def gradient_program(library):
        apply = partial(Stack(library).apply, x=x, mutable=True)
        return jax.make_jaxpr(jax.grad(lambda variables: apply(variables)[0].sum()))(variables)

    with layers.plain():
        assert str(program(layers)) == str(program(nn))
    if mode.is_tuned_for_cpu():
        assert is_fast_in_a_loop(gradient_program(layers))
        assert not is_fast_in_a_loop(gradient_program(nn))
