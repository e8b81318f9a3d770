"""A run as it is read from its folder. Opening one executes no Python from it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, UInt8

from imgcls_jax import files
from imgcls_jax.errors import UserError
from imgcls_jax.inference import compute_logits
from imgcls_jax.options import ReadOptions
from imgcls_jax.store import checkpoints
from imgcls_jax.store.graph import Forward, load_graph

FORMAT_VERSION = 2

CONFIG = "config.json"
SPLIT = "split.json"
GRAPH = "graph.jaxexport"
CHECKPOINTS = "checkpoints"
METRICS = "metrics.csv"
RESULT = "result.json"


@dataclass(frozen=True)
class Run:
    folder: Path
    config: dict[str, Any] = field(repr=False)
    history: list[checkpoints.Row] = field(repr=False)  # a row an epoch
    best: checkpoints.Row
    variables: dict[str, Any] = field(repr=False)  # the best checkpoint's, for `model.apply`

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(self.config["class_names"])

    @property
    def image_shape(self) -> tuple[int, int, int]:
        height, width, channels = self.config["preprocessing"]["image_shape"]
        return height, width, channels

    @property
    def result(self) -> dict[str, Any]:
        """result.json, which a run has once it has finished."""
        return files.read_json(self.folder / RESULT)

    def reading_with(self, reading: ReadOptions | None) -> ReadOptions:
        """The run's own keys, unless `reading` names any. Skipping must be asked for again."""
        reading, own = reading or ReadOptions(), self.config["settings"]["reading"]
        if replace(reading, skip_bad=False) != ReadOptions():
            return reading
        shape = own["raw_shape"] and tuple(own["raw_shape"])
        return ReadOptions(own["image_key"], own["label_key"], shape, reading.skip_bad)

    def logits(self, images: UInt8[np.ndarray, "n h w c"]) -> Float[np.ndarray, "n classes"]:
        """Classify unscaled pixels of the run's `image_shape`."""
        if images.dtype != np.uint8 or images.shape[1:] != self.image_shape:
            raise UserError(
                f"This run takes a batch of uint8 images of shape {self.image_shape}, "
                f"not {images.dtype} of shape {images.shape}."
            )
        return compute_logits(self.classify, images)

    def classify(self, batch: UInt8[np.ndarray, "n h w c"]) -> jax.Array:
        """`logits` for one batch as it is, compiled again for each new batch size."""
        return self.forward(self._on_device, batch)

    @cached_property
    def _on_device(self) -> dict[str, Any]:
        return jax.device_put(self.variables)

    @cached_property
    def forward(self) -> Forward:
        """The stored graph: `(variables, images)` to logits."""
        serialized = (self.folder / GRAPH).read_bytes()
        try:
            return load_graph(serialized)
        except Exception as error:  # a flatbuffer fails wherever its parser happens to be
            raise UserError(
                f"This jax cannot read {self.folder / GRAPH}. To write it anew, run the run's "
                "script with --resume."
            ) from error


def open_run(folder: str | Path) -> Run:
    folder = Path(folder).expanduser()
    config, progress = read_config(folder), read_trained(folder)
    assert progress.best
    variables = checkpoints.load_weights(folder / CHECKPOINTS, int(progress.best["step"]))
    return Run(folder, config, progress.history, progress.best, variables)


def read_trained(folder: Path) -> checkpoints.Progress:
    progress = checkpoints.read_progress(folder / CHECKPOINTS)
    if not (progress and progress.best):
        raise UserError(f"{folder} stopped within its first epoch. Go on with --resume.")
    return progress


def runs_inside(folder: Path) -> list[Path]:
    """Those of a series or a sweep, or all of one script's."""
    return sorted(config.parent for config in folder.glob(f"*/{CONFIG}"))


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        found = runs_inside(folder)
        hint = f"Did you mean {found[-1]}?" if found else "Give one like runs/NAME/TIME."
        raise UserError(f"{folder} is not a run folder: it has no {CONFIG}. {hint}")
    config = files.read_json(folder / CONFIG)
    version = config.get("format_version")
    if version is None:
        raise UserError(f"{folder / CONFIG} is not from an imgcls-jax run.")
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{folder} has format version {version}, and this imgcls-jax reads versions "
            f"1 to {FORMAT_VERSION}. Upgrade it."
        )
    return config
