"""Which network a set of timm's weights belongs to, read from their shapes and its name.

Each pattern lists the members whose every choice is known. Others can have the same shapes and yet
compute something else, so they are refused.
"""

import math
import re
from collections.abc import Callable, Iterable
from itertools import count, takewhile
from typing import NamedTuple

import flax.linen as nn

from imgcls_jax.errors import UserError
from imgcls_jax.models.convnext import ConvNeXt
from imgcls_jax.models.hub import Config
from imgcls_jax.models.mobilenet import MobileNetV3, Row
from imgcls_jax.models.resnet import ResNet
from imgcls_jax.models.vit import ViT

Shapes = dict[str, tuple[int, ...]]  # by timm's names


class Family(NamedTuple):
    members: str  # a regular expression
    build: Callable[[str, Shapes], nn.Module]  # the network, without its last layer
    classifier: str  # the name of that layer
    pooling: str = "avg"


def _count(shapes: Shapes, prefix: str, start: int = 0) -> int:
    """How many modules, from `start` on, have names like `prefix`, which has a {} for a number."""

    def exists(number: int) -> bool:
        return any(name.startswith(prefix.format(number)) for name in shapes)

    return len(list(takewhile(exists, count(start))))


def _outputs(shapes: Shapes, layer: str) -> int:
    """0 if there is no such layer."""
    return shapes.get(f"{layer}.weight", (0,))[0]


def _resnet(name: str, shapes: Shapes) -> nn.Module:
    stages = range(1, 1 + _count(shapes, "layer{}.", start=1))
    outputs, inputs, *_ = shapes["layer1.0.conv2.weight"]
    stem = (_outputs(shapes, x) for x in ("conv1", "conv1.0", "conv1.3", "conv1.6"))
    return ResNet(
        num_classes=0,
        depths=tuple(_count(shapes, f"layer{stage}.{{}}.") for stage in stages),
        bottleneck="layer1.0.conv3.weight" in shapes,
        stem=tuple(filter(None, stem)),
        inner_width=outputs,
        groups=outputs // inputs,
        pooled_shortcuts="layer2.0.downsample.2.weight" in shapes,
        squeeze="layer1.0.se.fc1.weight" in shapes,
        normalise=False,
    )


def _vit(name: str, shapes: Shapes) -> nn.Module:
    width, _, patch, _ = shapes["patch_embed.proj.weight"]
    return ViT(
        num_classes=0,
        patch=patch,
        width=width,
        depth=_count(shapes, "blocks.{}."),
        heads=min(width // 64, 16),  # the one size that no shape shows
        mlp_ratio=_outputs(shapes, "blocks.0.mlp.fc1") / width,
        layer_scale="blocks.0.ls1.gamma" in shapes,
        registers=shapes.get("reg_token", (0, 0))[1],
        distilled="dist_token" in shapes,
        clip="norm_pre.weight" in shapes,
    )


def _convnext(name: str, shapes: Shapes) -> nn.Module:
    stages = range(_count(shapes, "stages.{}."))
    return ConvNeXt(
        num_classes=0,
        widths=tuple(_outputs(shapes, f"stages.{stage}.blocks.0.norm") for stage in stages),
        depths=tuple(_count(shapes, f"stages.{stage}.blocks.{{}}.") for stage in stages),
        v2="stages.0.blocks.0.mlp.grn.weight" in shapes,
        overlapping_stem=_outputs(shapes, "stem.0") if name.endswith("_ols") else 0,
    )


def _mobilenet(name: str, shapes: Shapes) -> nn.Module:
    strides, relu_stages = ((2, 2, 2, 1, 2), 2) if "small" in name else ((1, 2, 2, 2, 1, 2), 3)
    is_minimal = "minimal" in name

    def row(stage: int, number: int) -> Row:
        block = f"blocks.{stage}.{number}"
        first, last = (_outputs(shapes, f"{block}.{x}") for x in ("conv_pw", "conv_pwl"))
        return Row(
            side=shapes[f"{block}.conv_dw.weight"][-1],
            expanded=first if last else 0,
            outputs=last or first,
            squeezed=_outputs(shapes, f"{block}.se.conv_reduce"),
            stride=1 if number else strides[stage],
            relu=is_minimal or stage < relu_stages,
        )

    stem, last, features = (
        _outputs(shapes, x) for x in ("conv_stem", f"blocks.{len(strides)}.0.conv", "conv_head")
    )
    stages = tuple(
        tuple(row(stage, number) for number in range(_count(shapes, f"blocks.{stage}.{{}}.")))
        for stage in range(len(strides))
    )
    return MobileNetV3(stages, (stem, last, features), is_minimal, name.startswith("tf_"))


FAMILIES = {
    "ResNet": Family(r"(wide_|se)?res(net|next)\d+[cdst]?(_2|_\d+x\d+d)?", _resnet, "fc"),
    "ViT": Family(
        r"(vit|deit3?)_[a-z]+(_distilled)?_patch\d+(_clip)?_\d+(_miil)?"
        r"|vit_(small|base|large)_patch14(_reg4)?_dinov2",
        _vit,
        "head",
        pooling="token",
    ),
    "ConvNeXt": Family(
        r"convnext(v2)?_(atto|femto|pico|nano|tiny|small|base|x?large|huge)(_ols)?",
        _convnext,
        "head.fc",
    ),
    "MobileNetV3": Family(
        r"(tf_)?mobilenetv3_(small|large)(_minimal)?_\d+d?", _mobilenet, "classifier"
    ),
}


def family_of(config: Config) -> Family:
    name = config["architecture"]
    family = next((x for x in FAMILIES.values() if re.fullmatch(x.members, name)), None)
    if family is None:
        raise UserError(
            f"{name} is not a kind of network that can be loaded. Choose an ordinary ResNet, ViT, "
            "DeiT, DINOv2, ConvNeXt or MobileNetV3, such as timm/convnext_tiny.fb_in22k_ft_in1k."
        )
    if config.get("model_args") or config.get("global_pool", family.pooling) != family.pooling:
        raise UserError(
            f"This {name} has a changed layout, which cannot be loaded. Choose another."
        )
    return family


def relative_depths(names: Iterable[str]) -> dict[str, float]:
    """Where each part of a backbone lies: 0 for the stem, up to 1 for what follows the blocks."""

    def place(name: str) -> tuple[float, ...]:
        if re.match(r"blocks_|layer\d|stages_", name):
            numbers = [int(x) for x in re.findall(r"\d+", name)[:2]]
            return (numbers[0], 0) if "downsample" in name else tuple(numbers)
        return (math.inf,) if name in ("norm", "head_norm", "conv_head") else (-1,)

    places = {name: place(name) for name in names}
    order = sorted({(-1,), *places.values(), (math.inf,)})
    return {name: order.index(x) / (len(order) - 1) for name, x in places.items()}
