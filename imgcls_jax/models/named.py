"""Pretrained networks by name."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from imgcls_jax.errors import UserError
from imgcls_jax.models.families import family_of
from imgcls_jax.models.hub import Source
from imgcls_jax.models.loading import Arrays, converted, read_arrays
from imgcls_jax.models.resnet import Maps
from imgcls_jax.models.vit import ViT


def pretrained(
    source: str | Path, num_classes: int | None = None, *, fixed_statistics: bool = True
) -> "Pretrained":
    """One of timm's ResNets, ViTs, ConvNeXts or MobileNetV3s, whose `init` gives its weights.

    It takes colour or grey pixels from 0 to 1, at any size, and normalises them itself. Its
    parameters are "backbone/*" and "head/*".

    Args:
        source: A Hugging Face name, or a folder that holds config.json and model.safetensors.
        num_classes: The logits of a new last layer, which starts at zero. An experiment takes
            it from the data. None keeps the published last layer, and 0 gives the features.
        fixed_statistics: Keep BatchNorm's pretrained mean and variance during training.

    Returns:
        A linen module, which can also be a part of your own.

    Example:
        Experiment(data="photos", model=partial(models.pretrained, "timm/resnet18.a1_in1k"))
    """
    found = Source(source)
    family = family_of(config := found.config())  # before the large download
    with found.tensors() as file:
        shapes = {x: tuple(file.get_slice(x).get_shape()) for x in file.keys()}  # noqa: SIM118
    try:
        backbone = family.build(config["architecture"], shapes)
    except KeyError as error:
        raise UserError(f"{source} does not fit: it has no {error.args[0]}.") from None
    published = shapes.get(f"{family.classifier}.weight", (0,))[0]
    return Pretrained(
        num_classes=published if num_classes is None else num_classes,
        backbone=backbone.clone(name=None),  # so that a module which calls us does not adopt it
        source=found,
        mean=config["pretrained_cfg"]["mean"],
        std=config["pretrained_cfg"]["std"],
        keeps_head=num_classes is None,
        fixed_statistics=fixed_statistics,
    )


def source_of(model: Callable[..., nn.Module]) -> Source | None:
    """Where an experiment's `model` has its weights from, if it is a partial of `pretrained`."""
    if isinstance(model, partial) and model.func is pretrained:
        return Source(model.args[0] if model.args else model.keywords["source"])
    return None


class Pretrained(nn.Module):
    """What `pretrained` returns."""

    num_classes: int
    backbone: nn.Module
    source: Source
    mean: tuple[float, ...]
    std: tuple[float, ...]
    keeps_head: bool
    fixed_statistics: bool

    @nn.compact
    def __call__(self, images: Maps, *, train: bool) -> Float[Array, "n k"]:
        if images.shape[-1] not in (1, 3):
            raise UserError(
                f"{self.source.name} takes grey or colour images, not {images.shape[-1]} bands."
            )
        mean, std = jnp.array([self.mean, self.std], images.dtype)
        x = self.backbone((images - mean) / std, train=train and not self.fixed_statistics)
        if self.num_classes:
            x = nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros, name="head")(x)
        if self.is_initializing():
            self._load(images.shape[1:3])
        return x

    @nn.nowrap
    def _load(self, size: tuple[int, ...]) -> None:
        """Replace the random values that the layers have just drawn."""
        stored = read_arrays(self.source)
        head = _take_head(stored, family_of(self.source.config()).classifier)
        if self.keeps_head and self.num_classes:
            self.put_variable("params", "head", jax.tree.map(jnp.asarray, head))
        if isinstance(self.backbone, ViT):
            _fit_to_vit(stored, self.backbone, size)
        fresh = {kind: x["backbone"] for kind, x in self.variables.items() if "backbone" in x}
        for kind, loaded in converted(stored, fresh, self.source.name).items():
            self.put_variable(kind, "backbone", jax.tree.map(jnp.asarray, loaded))


def _take_head(stored: Arrays, name: str) -> dict[str, Any]:
    """A distilled DeiT averages two heads, which is one head on both of their tokens."""
    names = [x for x in (name, "head_dist") if f"{x}.weight" in stored]
    kernels = [stored.pop(f"{x}.weight").T / len(names) for x in names]
    biases = [stored.pop(f"{x}.bias", np.zeros(kernels[0].shape[1], np.float32)) for x in names]
    return {"kernel": np.concatenate(kernels), "bias": np.mean(biases, 0)} if names else {}


def _fit_to_vit(stored: Arrays, vit: ViT, size: tuple[int, ...]) -> None:
    """Resample the position embeddings as timm does, and fill in zeros for what some leave out."""
    embeddings = stored["pos_embed"][0]
    side = math.isqrt(len(embeddings))
    extra, grid = np.split(embeddings, [len(embeddings) - side**2])
    shape = *(math.ceil(pixels / vit.patch) for pixels in size), vit.width
    grid = jax.image.resize(grid.reshape(side, side, -1), shape, "cubic").reshape(-1, vit.width)
    extra = np.pad(extra, ((0, vit.extra_tokens - len(extra)), (0, 0)))
    stored["pos_embed"] = jnp.concatenate([extra, grid])[None]
    stored.setdefault("patch_embed.proj.bias", np.zeros(vit.width, np.float32))
    for number in range(vit.depth):
        stored.setdefault(f"blocks.{number}.attn.qkv.bias", np.zeros(3 * vit.width, np.float32))
