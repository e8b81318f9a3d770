"""Starting a ResNet from timm's weights."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from imgcls_jax.errors import UserError

FILE = "model.safetensors"
PYTORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


def load_pretrained(
    variables: dict[str, Any], images: object = None, *, source: str | Path, head: bool = False
) -> dict[str, Any]:
    """An `initialise` function that loads timm's weights into a ResNet.

    Args:
        variables, images: As the experiment gives them. The images are not used.
        source: A Hugging Face name, or a folder that holds model.safetensors.
        head: Also load the last layer, which otherwise stays new.

    Returns:
        The pretrained variables.

    Example:
        initialise=partial(models.load_pretrained, source="timm/resnet18.a1_in1k")
    """
    stored, flat = _read(source), flatten_dict(variables)
    for path, fresh in flat.items():
        _, *modules, leaf = path
        if modules == ["fc"] and not head:
            continue
        name = ".".join([*(x.replace("_", ".") for x in modules), PYTORCH_NAMES.get(leaf, leaf)])
        array = stored.pop(name, np.empty(0))
        if array.ndim > 1:  # PyTorch has outputs, inputs, and then the window
            array = np.moveaxis(array, (0, 1), (-1, -2))
        if array.shape != fresh.shape:
            raise UserError(f"{source} does not fit: it has no {name} of shape {fresh.shape}.")
        flat[path] = array
    if unused := [x for x in stored if not x.startswith("fc.") and "num_batches" not in x]:
        raise UserError(f"{source} does not fit: this network has no {unused[0]}.")
    return unflatten_dict(flat)


def _read(source: str | Path) -> dict[str, np.ndarray]:
    try:
        import huggingface_hub
    except ImportError:
        raise UserError('Pretrained weights need pip install -e ".[pretrained]".') from None
    folder = Path(source).expanduser()
    # What starts in a folder that is here is a path, even if the rest is mistyped.
    is_local = (
        isinstance(source, Path) or source.startswith(".") or Path(*folder.parts[:1]).exists()
    )
    try:
        path = folder / FILE if is_local else huggingface_hub.hf_hub_download(str(source), FILE)
        return safetensors.numpy.load_file(path)
    except Exception as error:  # the hub, its HTTP client and safetensors share no base class
        raise UserError(
            f"Cannot read {FILE} from {source}: {str(error).strip().splitlines()[0]}\n"
            "Give a Hugging Face name, or a folder that holds that file."
        ) from error
