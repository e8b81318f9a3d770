"""config.json, and whether two of them are of one run."""

import dataclasses
import json
import platform
import re
import zlib
from collections.abc import Iterable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from imgcls_jax.data.splitting import Splits
from imgcls_jax.errors import UserError
from imgcls_jax.experiment import Experiment
from imgcls_jax.inference.graph import Graph
from imgcls_jax.models.named import source_of
from imgcls_jax.run_folder.reading import FORMAT_VERSION
from imgcls_jax.runtime import cluster, devices

BOOKKEEPING = ("checkpoint_minutes", "on_epoch")  # settings that change no result
# A resume also lets these change. It judges the data by its content, and not by where it is.
INCIDENTAL = (*BOOKKEEPING, "comment", "data", "leave_out", "learns_from")
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


def make_config(experiment: Experiment, name: str, splits: Splits, graph: Graph) -> dict[str, Any]:
    train, source = splits.train, source_of(experiment.model)
    return {
        "format_version": FORMAT_VERSION,
        "name": name,
        "source": train.name,
        "data_digest": splits.origin,
        "settings": _describe(experiment),
        "class_names": list(train.class_names),
        "preprocessing": {
            "image_shape": list(train.image_shape),
            "pixel_range": list(experiment.pixel_range),
            "fit": experiment.resizing()[1],
            "bits": train.bits,
            "last_band_is_alpha": False,
        },
        **({"pretrained": source.describe()} if source else {}),
        "graph": graph.describe(),
        "images": {part: len(dataset) for part, dataset in splits.parts.items()},
        "device": devices.describe(),
        "precision": devices.resolve_precision(experiment.precision),
        "versions": {"python": platform.python_version()} | {x: version(x) for x in LIBRARIES},
    }


def all_settings(config: dict[str, Any], kind: type[Experiment] = Experiment) -> dict[str, Any]:
    """A setting that is newer than the run has its default in `kind`."""
    defaults = {
        field.name: _describe(make() if callable(make := field.default_factory) else field.default)
        for field in dataclasses.fields(kind)
    }
    reading = defaults["reading"] | config["settings"]["reading"]
    return defaults | config["settings"] | {"reading": reading}


def differences(then: dict[str, Any], experiment: Experiment) -> dict[str, str]:
    """By name, the settings that may train another model. Code may only have been renamed."""
    before, changed = all_settings(then, type(experiment)), {}
    for name, value in _describe(experiment).items():
        old, new = before[name], value
        # These are not in the fingerprint, so their arguments are compared, but not their names.
        if name in ("initialise", "finalize", "init_extra") and old and new:
            old, new = (str(x).partition("(")[2] for x in (old, new))
        if name in ("metrics", "validation_metrics") and list(old) != list(new):
            changed["columns"] = f"the metrics were {list(old)} and are now {list(new)}"
        elif name not in INCIDENTAL and old != new:
            changed[name] = f"{name} was {before[name]} and is now {value}"
    return changed


def refuse_changes(changes: Iterable[str]) -> None:
    if text := "; ".join(changes):
        raise UserError(
            f"Cannot resume: {text}. Put it back, or start another run with a new --out."
        )


def check_processes_agree(config: dict[str, Any], splits: Splits) -> None:
    if jax.process_count() == 1:  # the record of a large data set is slow to write out
        return
    settings = {name: x for name, x in config["settings"].items() if name not in INCIDENTAL}
    digest = zlib.crc32(json.dumps([settings, splits.record()]).encode()) >> 1
    if len(set(cluster.gather(digest).tolist())) > 1:
        raise UserError("The processes of this job differ in their settings or data. Match them.")


def _describe(value: Any) -> Any:
    """A setting as JSON that is the same in every process."""
    if isinstance(value, np.generic):  # such as a seed from np.arange
        return value.item()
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
