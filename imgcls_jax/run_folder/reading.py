"""The files of a run's folder, each checked as it is read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from imgcls_jax.data.dataset import Dataset
from imgcls_jax.data.decode import BANDS
from imgcls_jax.data.loading import load_unchecked
from imgcls_jax.data.record import SPLIT, Record, read_record
from imgcls_jax.errors import UserError
from imgcls_jax.inference.graph import Graph, unwrap
from imgcls_jax.options import Fit, ReadOptions
from imgcls_jax.run_folder import checkpoints, schemas
from imgcls_jax.runtime import files

FORMAT_VERSION = 3

CONFIG = "config.json"
GRAPH = "graph.stablehlo"
WRAPPED_GRAPH = "graph.jaxexport"
CHECKPOINTS = "checkpoints"
METRICS = "metrics.csv"
RESULT = "result.json"


def load_as_stored(
    config: dict[str, Any], data: str | Path, reading: ReadOptions, *, download: bool = True
) -> Dataset:
    """`data`, unchecked, with the pixels that the run of `config` takes."""
    shape, (bits, has_alpha) = config["preprocessing"]["image_shape"], decoding_of(config)
    dataset = load_unchecked(
        data, reading, tuple(shape), bits, fit=fit_of(config), download=download
    )
    return replace(dataset, remarks=dataset.remarks | {BANDS: 0}) if has_alpha else dataset


def decoding_of(config: dict[str, Any]) -> tuple[int | None, bool]:
    """The depth of 16-bit files, and whether an array's second or fourth band is transparency."""
    stored = {"bits": 16, "last_band_is_alpha": True} | config["preprocessing"]  # before format 3
    return stored["bits"], bool(stored["last_band_is_alpha"])


def fit_of(config: dict[str, Any]) -> Fit:
    return config["preprocessing"].get("fit", "stretch")


def read_graph(path: Path, described: dict[str, Any] | None) -> Graph:
    if not described:
        return unwrap(path.read_bytes())
    arguments, platforms = tuple(described["arguments"]), tuple(described["platforms"])
    graph = Graph(path.read_bytes(), arguments, platforms, described["calling_convention"])
    if graph.describe()["sha256"] != described["sha256"]:
        raise ValueError("its checksum is wrong")
    return graph


def read_result(folder: Path, progress: checkpoints.Progress) -> dict[str, Any]:
    result = files.read_json(folder / RESULT, schemas.Result)
    if result["best_epoch"] != (progress.best or {}).get("epoch"):
        raise UserError(f"{folder / RESULT} is not of these checkpoints. --resume writes it anew.")
    return result


def read_split(folder: Path, progress: checkpoints.Progress) -> Record:
    record = read_record(folder)
    if progress.split not in (None, digest_of_split(record)):
        raise files.damaged(folder / SPLIT, "the checkpoints were trained on other images")
    return record


def digest_of_split(record: Record) -> str:
    parts = record["train"], record["validation"], record["test"]
    return files.digest_of("/".join(map("".join, parts)).encode(errors="replace"))


def read_trained(folder: Path) -> checkpoints.Progress:
    progress = checkpoints.read_progress(folder / CHECKPOINTS)
    if not (progress and progress.best):
        if (folder / RESULT).exists():
            raise UserError(f"{folder} has lost its checkpoints. Restore them from a copy.")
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
    config = files.read_json(folder / CONFIG, schemas.Version)
    version = config.get("format_version")
    if version is None:
        raise UserError(f"{folder / CONFIG} is not from an imgcls-jax run.")
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{folder} has format version {version}, and this imgcls-jax reads versions "
            f"1 to {FORMAT_VERSION}. Upgrade it."
        )
    files.validated(config, schemas.Config, folder / CONFIG)
    if len(set(config["class_names"])) < len(config["class_names"]):
        raise files.damaged(folder / CONFIG, "it names a class twice")
    return config
