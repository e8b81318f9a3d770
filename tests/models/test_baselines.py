"""The CIFAR ResNets, Wide ResNets and vision transformers."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import noise, tiny_experiment

from imgcls_jax import UserError, models, run, schedules
from imgcls_jax.models.stochastic_depth import drop_path, drop_rates

KEY = jax.random.key(0)
IMAGES = (noise(2, 11, 14, 3) / 255).astype(np.float32)
SMALL = [
    partial(models.CifarResNet, depth=8, width=4),
    partial(models.WideResNet, depth=10, widen=1, dropout=0.1),
    partial(models.ViT, patch=3, width=16, depth=2, heads=2),
]


def shapes(model, side=32):
    return jax.eval_shape(partial(model.init, train=False), KEY, jnp.zeros((1, side, side, 3)))


# The papers round these: 0.27M to 1.7M, then 2.2M, 11.0M and 36.5M. The ViTs' are timm's.
@pytest.mark.parametrize(
    ("model", "side", "count"),
    [
        (models.CifarResNet(10), 32, 269_722),
        (models.CifarResNet(10, 32), 32, 464_154),
        (models.CifarResNet(10, 44), 32, 658_586),
        (models.CifarResNet(10, 56), 32, 853_018),
        (models.CifarResNet(10, 110), 32, 1_727_962),
        (models.WideResNet(10, 40, 2), 32, 2_243_546),
        (models.WideResNet(10, 16, 8), 32, 10_961_370),
        (models.WideResNet(10), 32, 36_479_194),
        (models.ViT(1000), 224, 5_717_416),
        (models.ViT(1000, width=384, heads=6), 224, 22_050_664),
        (models.ViT(1000, width=768, heads=12), 224, 86_567_656),
    ],
)
def test_trained_parameters_are_as_published(model, side, count):
    assert sum(x.size for x in jax.tree.leaves(shapes(model, side)["params"])) == count


@pytest.mark.slow
def test_a_transformer_is_one_made_of_linens_own_attention():
    model, random = models.ViT(3, patch=7, width=8, depth=1, heads=2), np.random.default_rng(0)
    images = IMAGES[:, :7]
    like = jax.eval_shape(partial(model.init, train=False), KEY, images)["params"]
    params = jax.tree.map(lambda x: random.normal(0, 0.4, x.shape).astype("f"), like)
    weights = params | params["blocks_0"]

    def layer(name, x):
        if name.startswith("norm"):
            return nn.LayerNorm().apply({"params": weights[name]}, x)
        return x @ weights[name]["kernel"].reshape(x.shape[-1], -1) + weights[name]["bias"]

    patches = np.stack(np.split(images, 2, axis=2), 1).reshape(2, 2, -1)
    x = np.hstack([params["cls_token"].repeat(2, 0), layer("patch_embed_proj", patches)])
    x += params["pos_embed"]
    parts = np.split(layer("attn_qkv", layer("norm1", x)), 3, axis=-1)
    attended = nn.dot_product_attention(*(part.reshape(2, 3, 2, 4) for part in parts))
    x += layer("attn_proj", attended.reshape(x.shape))
    x += layer("mlp_fc2", nn.gelu(layer("mlp_fc1", layer("norm2", x)), approximate=False))
    with jax.default_matmul_precision("highest"):
        found = model.apply({"params": params}, images, train=False)
    np.testing.assert_allclose(found, layer("head", layer("norm", x)[:, 0]), atol=5e-3)


@pytest.mark.slow
def test_a_shortcut_without_parameters_takes_every_second_pixel():
    model = models.CifarResNet(3, depth=8, width=4)
    variables = model.init(KEY, IMAGES, train=False)
    variables["params"]["layer2_0"]["bn2"]["scale"] *= 0  # leaves only the shortcut
    kept = model.apply(variables, IMAGES, train=False, capture_intermediates=True)[1]
    (before,), (after,) = (kept["intermediates"][x]["__call__"] for x in ("layer1_0", "layer2_0"))
    np.testing.assert_array_equal(after, np.pad(before[:, ::2, ::2], [(0, 0)] * 3 + [(0, 4)]))


@pytest.mark.parametrize("network", SMALL)
@pytest.mark.slow
def test_it_trains_with_stochastic_depth(network, photos, tmp_path, no_report):
    model = partial(network, stochastic_depth=0.2)
    experiment = tiny_experiment(photos, model=model, learning_rate=0.01, epochs=8)
    assert run(experiment, tmp_path).result["test_accuracy"] == 1


@pytest.mark.parametrize("network", [*SMALL, partial(models.ResNet, depths=(1, 1))])
def test_only_training_draws_blocks_to_skip(network):
    def draws(stochastic_depth, train):
        init = partial(network(3, stochastic_depth=stochastic_depth).init, train=train)
        return str(jax.make_jaxpr(lambda: init(KEY, IMAGES))()).count("_bernoulli")

    assert draws(0.5, True) > draws(0, True) and draws(0.5, False) == 0


def test_stochastic_depth_skips_whole_images_and_keeps_the_mean():
    class Branch(nn.Module):
        @nn.compact
        def __call__(self, x):
            return drop_path(x, 0.25, train=True)

    found = Branch().apply({}, jnp.ones((4000, 3, 2)), rngs={"params": KEY})
    assert not np.ptp(found, axis=(1, 2)).any() and np.unique(found) == pytest.approx([0, 4 / 3])
    assert float(found.mean()) == pytest.approx(1, abs=0.03)
    assert drop_rates(0.3, 4) == pytest.approx([0, 0.1, 0.2, 0.3])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (models.CifarResNet(3, 18), "such as 8, 14, 20"),
        (models.WideResNet(3, 20), "such as 10, 16, 22"),
        (models.ViT(3, heads=5), "multiple of 5 heads"),
        (models.ViT(3, stochastic_depth=1), "below 1"),
    ],
)
def test_impossible_sizes_are_named(model, message):
    with pytest.raises(UserError, match=message):
        shapes(model)


def test_step_decay_is_the_resnet_papers():
    rates = map(schedules.step_decay(0.1, 64_000), (0, 31_999, 32_000, 47_999, 48_000, 63_999))
    assert list(map(float, rates)) == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.001])
    assert float(schedules.step_decay(0.1, 1)(0)) == pytest.approx(0.1)
