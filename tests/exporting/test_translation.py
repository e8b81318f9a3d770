"""ONNX Runtime's logits against the linen model's own."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import timm_weights
from helpers import noise

from imgcls_jax import UserError, layers, models
from imgcls_jax.exporting.to_onnx import runtime
from imgcls_jax.exporting.to_onnx.fuse import fuse
from imgcls_jax.exporting.to_onnx.ops import to_model
from imgcls_jax.exporting.to_onnx.translate import translate
from imgcls_jax.inference.graph import export_graph


def converted(model, shape, folder):
    """Checks the logits at two batch sizes, and returns how often the file has each operation."""
    images, random = noise(3, *shape), np.random.default_rng(0)

    def draw(path, x):  # no weight is 0 or 1, which would hide a mistake
        if x.ndim > 1:
            return np.float32(random.normal(0, (x.shape[-1] / x.size) ** 0.5, x.shape))
        return np.float32(random.uniform(-0.2, 0.2, x.shape) + (path[-1].key in ("var", "scale")))

    init = partial(model.init, train=False)
    variables = jax.tree.map_with_path(draw, jax.eval_shape(init, jax.random.key(0), images / 255))
    graph = export_graph(model, variables, shape, (-1, 1))
    given, logits = translate(graph, jax.tree.leaves(variables), shape)
    fuse(logits)
    runtime.save_optimised(to_model(given, logits), path := folder / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    with layers.plain():
        expected = jax.jit(partial(model.apply, train=False))(variables, images / 127.5 - 1)
    assert np.abs(expected[0] - expected[1]).max() > 1e-4
    for count in (1, 3):
        (found,) = runtime.open_session(path).run(None, {"images": images[:count]})
        np.testing.assert_allclose(found, expected[:count], rtol=1e-4, atol=2e-5)
    return Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (models.MLP, (9, 7, 1)),
        (models.SimpleCNN, (12, 10, 4)),
        (models.FashionCNN, (28, 28, 1)),
        (models.SmallCNN, (28, 28, 1)),
        (models.LandmarkCNN, (64, 64, 3)),
        (partial(models.VGGLike, widths=(4, 8), hidden=8), (16, 16, 3)),
        (partial(models.WhitenedCNN, widths=(24, 24, 24)), (32, 32, 3)),
        (partial(models.CifarResNet, depth=8), (16, 12, 3)),
        (partial(models.WideResNet, depth=10, widen=1), (8, 8, 3)),
        (partial(models.TinyNet, folded=True, depths=(1, 1, 1)), (28, 28, 1)),
        (partial(models.ViT, patch=4, width=12, depth=2, class_token=False), (10, 8, 3)),
    ],
)
def test_the_shipped_models(model, shape, tmp_path):
    operations = converted(model(num_classes=5), shape, tmp_path)
    assert not {"Where", "Exp", "Tanh", "Max", "Sqrt"} & set(operations)


@pytest.mark.parametrize("architecture", timm_weights.MEMBERS)
@pytest.mark.slow
def test_the_pretrained_families_become_whole_layers(architecture, tmp_path):
    folder = timm_weights.write_member(tmp_path / "weights", architecture)
    operations = converted(models.pretrained(str(folder), num_classes=5), (96, 64, 3), tmp_path)
    assert not {"Where", "Exp", "Max", "Pad"} & set(operations)
    assert operations["BatchNormalization"] <= 1  # for the pixels
    assert operations["Reciprocal"] <= 1  # a norm of the pooled features may stay in pieces
    if architecture.startswith(("resnet", "mobilenet")):
        assert operations["Transpose"] == 1 and not operations["Slice"]


class Own(nn.Module):
    body: Callable

    @nn.compact
    def __call__(self, x, *, train):
        return nn.Dense(3)(self.body(nn.Conv(4, (3, 3))(x)).reshape(len(x), -1))


class Cell(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.tanh(nn.Dense(x.shape[-1])(x)), None


def tokens(x):
    return x.reshape(len(x), -1, x.shape[-1])


BODIES = {
    "convolutions": lambda x: nn.Conv(
        6, (2, 3), (2, 1), kernel_dilation=(1, 2), feature_group_count=2
    )(x),
    "one and three sides": lambda x: nn.Conv(2, (3,))(tokens(nn.Conv(2, (2, 2, 2))(x[..., None]))),
    "reflection": lambda x: nn.Conv(2, (3, 3), padding="REFLECT")(
        nn.Conv(2, (3, 3), padding="CIRCULAR")(x)
    ),
    "depthwise": lambda x: layers.Conv(4, (3, 5), (2, 2), feature_group_count=4)(
        layers.Conv(4, (1, 3), padding="VALID", feature_group_count=4)(x)
    ),
    "pooling": lambda x: nn.avg_pool(
        nn.max_pool(x, (1, 2), (1, 2)), (3, 3), padding="SAME", count_include_pad=False
    ),
    "norms": lambda x: nn.RMSNorm()(
        nn.InstanceNorm()(nn.GroupNorm(2)(nn.LayerNorm(use_bias=False)(x)))
    ),
    "activations": lambda x: jnp.stack(
        [
            f(3 * x)
            for f in (
                nn.silu,
                nn.elu,
                nn.selu,
                nn.softplus,
                nn.leaky_relu,
                nn.relu6,
                jax.nn.mish,
                nn.log_sigmoid,
                nn.hard_tanh,
            )
        ],
        1,
    ),
    "almost a relu": lambda x: jnp.clip(x * 30, 0, 20) + nn.leaky_relu(x, 0.02) + nn.PReLU()(x),
    "an epsilon": lambda x: 1e-7 / (nn.relu(x) + 1e-7) + x,
    "arithmetic": lambda x: (
        jnp.sin(x) * jnp.abs(x) ** 1.5 + jax.lax.erf(x) / x.std((1, 2), keepdims=True)
    ),
    "attention": lambda x: nn.MultiHeadDotProductAttention(2)(
        tokens(x), mask=jnp.tri(48, dtype=bool)[None, None]
    ),
    "softmax": lambda x: (
        nn.softmax(x, axis=(1, 2)) + nn.log_softmax(x, axis=1) + nn.softmax(x, axis=2)
    ),
    "squeeze and excite": lambda x: x * nn.sigmoid(nn.Dense(4)(x.mean((1, 2))))[:, None, None],
    "bilinear pooling": lambda x: jnp.einsum("nhwa,nhwb->nab", x, x) / 48,
    "moving": lambda x: jnp.roll(x[:, ::-1, 1::2], 1, 1).transpose(0, 3, 1, 2)[:, np.array([2, 0])],
    "shuffle": lambda x: jnp.tile(x.reshape(*x.shape[:3], 2, 2).swapaxes(3, 4), (1, 1, 2, 1, 1)),
    "resizing": lambda x: jax.image.resize(
        jax.image.resize(x, (len(x), 5, 9, 4), "bilinear"), (len(x), 7, 4, 4), "nearest"
    ),
    "positions": lambda x: (
        tokens(x) + nn.Embed(48, 4)(jnp.arange(48)) + jnp.cumsum(tokens(x), 1) / 9
    ),
    "patches as a batch": lambda x: nn.Conv(2, (2, 2))(x.reshape(-1, 4, 6, 4)).reshape(len(x), -1),
    "edge padding": lambda x: jnp.pad(x, ((0, 0), (1, 2), (1, 1), (0, 0)), "edge"),
    "cropping": lambda x: nn.Conv(2, (3, 3), padding=((-1, 0), (2, 1)))(x),
    "masks": lambda x: x * (jnp.arange(4) & 1) + (x > 1).any(-1, keepdims=True) + (x > -1).all(),
    "indexing": lambda x: x.at[:, 1].set(x[:, 0] * 2)[:, *np.triu_indices(4)],
    "a table": lambda x: (
        x + jnp.zeros((8, 4)).at[:, ::2].set(jnp.sin(np.arange(8.0))[:, None])[:, None]
    ),
    "recurrence": lambda x: (
        nn.RNN(nn.GRUCell(3))(x[:, :3, 0]) + nn.RNN(nn.LSTMCell(3))(x[:, :3, 1])
    ),
    "counting": lambda x: (
        x * jnp.cumsum(jnp.ones(4)) + jnp.cumsum(jnp.arange(4)) + jnp.cumsum(x > 0, 1)
    ),
    "scanned layers": lambda x: nn.scan(
        Cell, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
    )()(x, None)[0],
}


@pytest.mark.parametrize("name", BODIES)
def test_a_users_own_model(name, tmp_path):
    assert converted(Own(BODIES[name]), (8, 6, 2), tmp_path)["Conv"]


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (jnp.sort, "sort"),
        (lambda x: jnp.fft.fft(x).real, "fft|complex"),
        (lambda x: x * x.argmax(), "argmax"),
        (lambda x: x * jnp.array([1, 2, 3, 4], jnp.bfloat16), "bfloat16"),
        (
            lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.max, (1, 2, 2, 1), (1,) * 4, "VALID"),
            "starts",
        ),
        (lambda x: nn.avg_pool(x, (2, 2), padding=((2, 2), (2, 2))), "Pad should be smaller"),
    ],
)
def test_an_operation_that_cannot_be_converted_is_named(body, name, tmp_path):
    with pytest.raises(UserError, match=f"cannot be converted to ONNX: .*({name})"):
        converted(Own(body), (8, 6, 2), tmp_path)
