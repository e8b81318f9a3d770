"""ResNets load PyTorch's weights, and then give PyTorch's logits."""

from functools import partial

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import noise, tiny_experiment

from imgcls_jax import UserError, models, run

IMAGES = (noise(2, 65, 48, 3) / 255).astype(np.float32)


def write_weights(folder, depths, bottleneck):
    """Seeded weights, under the names and in the shapes that timm saves."""
    random, weights = np.random.default_rng(0), {}

    def add(conv, norm, outputs, inputs, side):
        shape, fan_in = (outputs, inputs, side, side), inputs * side**2
        weights[f"{conv}.weight"] = random.standard_normal(shape, np.float32) / fan_in**0.5
        for name, middle in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{norm}.{name}"] = middle + (random.random(outputs, np.float32) - 0.5) / 2
        weights[f"{norm}.num_batches_tracked"] = np.array(7)

    add("conv1", "bn1", 64, 3, 7)
    channels = 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            name, width, inputs = f"layer{stage + 1}.{block}", 64 << stage, channels
            sizes = [(width, 1), (width, 3), (4 * width, 1)] if bottleneck else [(width, 3)] * 2
            for number, (outputs, side) in enumerate(sizes, start=1):
                add(f"{name}.conv{number}", f"{name}.bn{number}", outputs, channels, side)
                channels = outputs
            if inputs != channels:
                add(f"{name}.downsample.0", f"{name}.downsample.1", channels, inputs, 1)
    weights["fc.weight"] = random.standard_normal((3, channels), np.float32) / channels**0.5
    weights["fc.bias"] = random.standard_normal(3, np.float32)
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return weights


def shapes(model):
    return jax.eval_shape(partial(model.init, train=False), jax.random.key(0), IMAGES)


# The logits are timm 1.1's, for these weights and images normalised as ImageNet's.
@pytest.mark.usefixtures("each_device")
@pytest.mark.parametrize(
    ("network", "depths", "bottleneck", "expected"),
    [
        (
            models.ResNet18,
            (2, 2, 2, 2),
            False,
            [[1.872, -2.767, -1.074], [1.8562, -3.1214, -1.3454]],
        ),
        (
            models.ResNet50,
            (3, 4, 6, 3),
            True,
            [[-2.6104, -0.9388, -0.8686], [-2.808, -0.8295, -1.1163]],
        ),
    ],
)
def test_logits_are_pytorchs(network, depths, bottleneck, expected, tmp_path):
    write_weights(tmp_path, depths, bottleneck)
    model = network(num_classes=3)
    variables = models.load_pretrained(shapes(model), source=tmp_path, head=True)
    logits = jax.jit(partial(model.apply, train=False))(variables, IMAGES)
    np.testing.assert_allclose(logits, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depths": (1, 2)}, "it has no layer2.1"),
        ({"depths": (1,)}, "this network has no layer2.0"),
        ({"depths": (1, 1), "bottleneck": True}, "does not fit"),
    ],
)
def test_weights_of_another_network_are_refused(options, message, tmp_path):
    write_weights(tmp_path, (1, 1), False)
    with pytest.raises(UserError, match=message):
        models.load_pretrained(shapes(models.ResNet(3, **options)), source=tmp_path)


@pytest.mark.parametrize("content", [None, b"not weights"])
def test_a_bad_folder_is_named(content, tmp_path):
    if content:
        (tmp_path / "model.safetensors").write_bytes(content)
    source = str(tmp_path if content else tmp_path / "mistyped")
    with pytest.raises(UserError, match=f"Cannot read model.safetensors from {source}"):
        models.load_pretrained({}, source=source)


@pytest.mark.slow
def test_fine_tuning_keeps_and_counts_the_frozen_weights(photos, tmp_path, no_report):
    weights = write_weights(tmp_path / "weights", (1,), False)
    experiment = tiny_experiment(
        photos,
        model=partial(models.ResNet, depths=(1,), fixed_statistics=True),
        initialise=partial(models.load_pretrained, source=tmp_path / "weights"),
        frozen=("conv1/*", "bn1/*"),
        learning_rate=2e-3,
    )
    finished = run(experiment, tmp_path / "run")
    params, statistics = finished.variables["params"], finished.variables["batch_stats"]
    np.testing.assert_array_equal(params["bn1"]["scale"], weights["bn1.weight"])
    np.testing.assert_allclose(statistics["bn1"]["var"], weights["bn1.running_var"], rtol=1e-6)
    assert not np.allclose(params["layer1_0"]["bn1"]["scale"], weights["layer1.0.bn1.weight"])
    assert finished.result["test_accuracy"] == 1
    (tmp_path / "weights/model.safetensors").unlink()
    assert run(experiment, tmp_path / "run", resume=True).result == finished.result
    assert finished.result["parameters"] == sum(x.size for x in weights.values() if x.ndim)
