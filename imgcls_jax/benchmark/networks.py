"""The reference networks as lists of layers, in their tutorials' order, for Keras and PyTorch."""

from functools import partial
from typing import Any

import flax.linen as nn
import optax

from imgcls_jax import models
from imgcls_jax.experiment import Experiment

NORM, RELU, POOL, FLATTEN = ("norm",), ("relu",), ("pool",), ("flatten",)


def describe_for_peers(experiment: Experiment, classes: int) -> dict[str, Any] | None:
    """None if the experiment has anything that the peers have no translation of."""
    layers = _hidden_layers(experiment.model(num_classes=classes))
    optimizer = partial(experiment.optimizer)
    name = {optax.adam: "adam", optax.sgd: "sgd"}.get(optimizer.func)  # type: ignore[arg-type]
    extras = experiment.augment or experiment.frozen or set(optimizer.keywords) - {"momentum"}
    if not layers or not name or extras:
        return None
    momentum = optimizer.keywords.get("momentum", 0.0)
    return {
        "layers": [*layers, ("dense", classes)],
        "optimizer": name,
        "momentum": momentum,
        "is_only_in_torch": any(kind in ("residual", "transformer") for kind, *_ in layers),
    }


def _hidden_layers(model: nn.Module) -> list[tuple] | None:
    blocks: list[tuple]
    match model:
        case models.MLP() if model.activation in (nn.relu, nn.sigmoid):
            activation = RELU if model.activation is nn.relu else ("sigmoid",)
            return [FLATTEN, *(x for width in model.hidden for x in (("dense", width), activation))]
        case models.FashionCNN():
            blocks = [x for width in (16, 32) for x in (("conv", width, "same"), RELU, NORM, POOL)]
            head = [FLATTEN, ("dense", 784), RELU, ("dense", 256), RELU]
            return [*blocks, ("conv", 64, "same"), RELU, *head]
        case models.SmallCNN():
            convolutions = [("conv", 32, "valid"), RELU, ("conv", 64, "valid"), RELU, POOL]
            return [*convolutions, FLATTEN, ("dense", 128), RELU]
        case models.LandmarkCNN():
            blocks = [("conv", 20, "same"), RELU, POOL, ("conv", 64, "valid"), RELU, POOL]
            return [*blocks, ("conv", 32, "valid"), RELU, FLATTEN, ("dense", 50), RELU]
        case models.VGGLike(depths=None, skips=None):
            blocks = []
            for width in model.widths:
                conv = ("conv", width, "same")
                blocks += [("skip", [conv, NORM, RELU, conv, NORM]), RELU, POOL]
            hidden = [("dense", model.hidden), NORM, RELU]
            return [*blocks[:-1], FLATTEN, *hidden, ("dropout", model.dropout), *hidden]
        case models.CifarResNet(stochastic_depth=0):
            blocks = [
                ("residual", model.width << stage, 2 if stage and not block else 1)
                for stage in range(3)
                for block in range(model.depth // 6)
            ]
            return [("bare conv", model.width), NORM, RELU, *blocks, ("mean",), FLATTEN]
        case models.ViT(class_token=False, stochastic_depth=0):
            hidden_width = round(model.mlp_ratio * model.width)
            return [
                ("transformer", model.patch, model.width, model.depth, model.heads, hidden_width)
            ]
    return None
