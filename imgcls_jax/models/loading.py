"""From timm's arrays to a linen model's variables."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from imgcls_jax.errors import UserError
from imgcls_jax.models.hub import Source

PYTORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}

Arrays = dict[str, Any]  # by timm's names


def load_pretrained(
    variables: dict[str, Any], images: object = None, *, source: str | Path, head: bool = False
) -> dict[str, Any]:
    """An `initialise` function that loads timm's weights into a `ResNet` that you have built.

    `pretrained` is simpler: it builds the right network too, for more families.

    Args:
        variables, images: As the experiment gives them. The images are not used.
        source: A Hugging Face name, or a folder that holds model.safetensors.
        head: Also load the last layer, which otherwise stays new.

    Returns:
        The pretrained variables.

    Example:
        initialise=partial(models.load_pretrained, source="timm/resnet18.a1_in1k")
    """
    stored = read_arrays(Source(source))
    if head:
        return converted(stored, variables, source)
    body = {name: x for name, x in variables["params"].items() if name != "fc"}
    stored = {name: x for name, x in stored.items() if not name.startswith("fc.")}
    loaded = converted(stored, variables | {"params": body}, source)
    return loaded | {"params": variables["params"] | loaded["params"]}


def read_arrays(source: Source) -> Arrays:
    with source.tensors() as file:
        names = [name for name in file.keys() if "num_batches" not in name]  # noqa: SIM118
        return {name: file.get_tensor(name).astype(np.float32, copy=False) for name in names}


def converted(stored: Arrays, like: dict[str, Any], source: str | Path) -> dict[str, Any]:
    """Variables like `like`. Every array must find its place, or the network is another one."""
    left, flat = {name.replace(".", "_"): name for name in stored}, flatten_dict(like)
    for path, fresh in flat.items():
        _, *modules, leaf = path
        name = "_".join([*modules, PYTORCH_NAMES.get(leaf, leaf)])
        array = stored[left.pop(name)] if name in left else np.empty(0)
        if leaf == "kernel" and array.ndim > 1:  # PyTorch has outputs, inputs, and then the window
            array = np.moveaxis(array, (0, 1), (-1, -2))
            if math.prod(array.shape[:-2]) == 1 and len(fresh.shape) == 2:  # a 1x1 convolution
                array = array.reshape(array.shape[-2:])
        if array.shape != fresh.shape:
            raise UserError(f"{source} does not fit: it has no {name} of shape {fresh.shape}.")
        flat[path] = array
    if left:
        raise UserError(f"{source} does not fit: this network has no {min(left.values())}.")
    return unflatten_dict(flat)
