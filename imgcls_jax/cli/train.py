"""`imgcls train`: write a script from a recipe and the flags, and run that script."""

import inspect
import re
import runpy
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import tyro

from imgcls_jax.cli.commands import Data
from imgcls_jax.cli.flag_errors import OTHER_NAMES
from imgcls_jax.cli.output import parse
from imgcls_jax.cli.recipes import finetune, linear_probe
from imgcls_jax.cli.script import Flags, execute
from imgcls_jax.data.loading import canonical_name
from imgcls_jax.errors import UserError
from imgcls_jax.experiment import Experiment
from imgcls_jax.models.families import family_of
from imgcls_jax.models.hub import Source

ABOUT = "Train a pretrained network on your images, and score it."
DEFAULT_MODEL = "timm/vit_small_patch16_224.augreg_in21k"
DEFAULT_SIZE = 160  # its own 224 pixels take twice as long
DINOV2_SIZE = 168  # their own 518 take 15 times as long


@dataclass(frozen=True, kw_only=True)
class Request(Experiment):
    data: Data
    network: Annotated[str, tyro.conf.arg(name="model")] = DEFAULT_MODEL
    """One of timm's ResNets, ViTs, ConvNeXts or MobileNetV3s, or a folder that holds one."""
    finetune: bool = False
    """Train every layer, with lower rates for the earlier ones, and not only a new last layer."""


def train(args: list[str]) -> None:
    names = (x.partition("=")[0] for x in args)
    if any(OTHER_NAMES.get(name, name) == "--data" for name in names):
        raise UserError("Give the data with no flag before it: imgcls train DATA")
    recipe = finetune if "--finetune" in args else linear_probe  # it gives the flags their defaults
    defaults = Flags(Request(**vars(recipe.experiment) | {"data": tyro.MISSING}))
    flags = parse(
        Flags, args, OTHER_NAMES, default=defaults, prog="imgcls train", description=ABOUT
    )
    request = flags.experiment
    source = Source(request.network)
    family_of(config := source.config())  # refuses another kind before any image is decoded
    size = DINOV2_SIZE if "dinov2" in config["architecture"] else None
    size = DEFAULT_SIZE if request.network == DEFAULT_MODEL else size
    request = replace(request, image_size=request.image_size or size)
    changes: dict[str, Any] = {
        field.name: getattr(request, field.name)
        for field in fields(Experiment)
        if getattr(request, field.name) != getattr(recipe.experiment, field.name)
    }
    # Whole paths, so that the script works from any folder.
    changes["data"] = canonical_name(request.data)
    if "leave_out" in changes:
        changes["leave_out"] = canonical_name(Path(changes["leave_out"]))
    if "learns_from" in changes:
        changes["learns_from"] = tuple(canonical_name(Path(x)) for x in request.learns_from)
    network = str(source.folder.absolute() if source.folder else source.name)
    with TemporaryDirectory() as folder:
        script, text = Path(folder, "train.py"), inspect.getsource(recipe)
        script.write_text(filled_in(text, network, changes), encoding="utf-8")
        experiment = runpy.run_path(str(script))["experiment"]
        execute(replace(flags, experiment=experiment), {}, None, script)


def filled_in(recipe: str, network: str, changes: dict[str, Any]) -> str:
    """A recipe's text with other settings. Each value is written as a literal, and so stays one."""
    start, opening, rest = recipe.partition("experiment = Experiment(\n")
    settings, closing, end = rest.partition("\n)\n")
    lines = settings.replace('"timm/NAME"', repr(network)).split("\n")
    for name, value in changes.items():
        place = next((i for i, x in enumerate(lines) if x.startswith(f"    {name}=")), len(lines))
        lines[place : place + 1] = [f"    {name}={value!r},"]
        if is_dataclass(value):
            start = re.sub(r"(?<=import Experiment, )", f"{type(value).__name__}, ", start)
    return "".join([start, opening, "\n".join(lines), closing, end])
