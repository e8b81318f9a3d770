"""config.json, and whether two of them are of one run."""

import dataclasses
import json
import platform
import re
import zlib
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from typing import Any

import jax

from imgcls_jax import cluster
from imgcls_jax.data.splitting import Splits
from imgcls_jax.errors import UserError
from imgcls_jax.experiment import Experiment
from imgcls_jax.runtime import devices
from imgcls_jax.store.run import FORMAT_VERSION

# These change no weight. The data is judged by its content, and not by where it is.
INCIDENTAL = ("comment", "checkpoint_minutes", "on_epoch", "data", "leave_out")
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


def make_config(experiment: Experiment, name: str, source: str, splits: Splits) -> dict[str, Any]:
    train = splits.train
    return {
        "format_version": FORMAT_VERSION,
        "name": name,
        "source": source,
        "data_digest": splits.origin,
        "settings": _describe(experiment),
        "class_names": list(train.class_names),
        "preprocessing": {
            "image_shape": list(train.image_shape),
            "pixel_range": list(experiment.pixel_range),
        },
        "images": {part: len(dataset) for part, dataset in splits.parts.items()},
        **{f"{part}_images_with_copies": count for part, count in splits.overlap().items()},
        "device": devices.describe(),
        "precision": devices.resolve_precision(experiment.precision),
        "versions": {"python": platform.python_version()} | {x: version(x) for x in LIBRARIES},
    }


def all_settings(config: dict[str, Any]) -> dict[str, Any]:
    """A setting that is newer than the run has its default."""
    defaults = {field.name: field.default for field in dataclasses.fields(Experiment)}
    return _describe(defaults) | config["settings"]


def differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The settings that would train another model."""
    before = all_settings(then)
    return [
        f"{name} was {before[name]} and is now {value}"
        for name, value in now["settings"].items()
        if name not in INCIDENTAL and before[name] != value
    ]


def check_processes_agree(config: dict[str, Any], splits: Splits) -> None:
    if jax.process_count() == 1:  # the record of a large data set is slow to write out
        return
    settings = {name: x for name, x in config["settings"].items() if name not in INCIDENTAL}
    digest = zlib.crc32(json.dumps([settings, splits.record()]).encode()) >> 1
    if len(set(cluster.gather(digest).tolist())) > 1:
        raise UserError("The processes of this job differ in their settings or data. Match them.")


def _describe(value: Any) -> Any:
    """A setting as JSON that is the same in every process."""
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, tuple | list):
        return [_describe(item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _describe(item) for name, item in value.items()}
    if isinstance(value, partial):
        named = [f"{name}={_describe(item)}" for name, item in value.keywords.items()]
        arguments = [*(str(_describe(item)) for item in value.args), *named]
        return f"{_describe(value.func)}({', '.join(arguments)})"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: _describe(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", str(value))
