"""Starting a run folder, or taking up one that exists."""

import dataclasses
import fcntl
import platform
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from imgcls_jax import files
from imgcls_jax.data.splitting import Splits
from imgcls_jax.errors import UserError
from imgcls_jax.experiment import Experiment
from imgcls_jax.layers import device
from imgcls_jax.store.run import CONFIG, FORMAT_VERSION, SPLIT, read_config

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


def make_config(experiment: Experiment, name: str, source: str, splits: Splits) -> dict[str, Any]:
    train = splits.train
    return {
        "format_version": FORMAT_VERSION,
        "name": name,
        "source": source,
        "settings": _describe(experiment),
        "class_names": list(train.class_names),
        "preprocessing": {
            "image_shape": list(train.image_shape),
            "pixel_range": list(experiment.pixel_range),
        },
        "images": {part: len(dataset) for part, dataset in vars(splits).items()},
        "test_images_with_copies": splits.overlap(),
        "device": device.describe_device(),
        "precision": device.resolve_precision(experiment.precision),
        "versions": {"python": platform.python_version()} | {x: version(x) for x in LIBRARIES},
    }


def check_target(out: Path | None, resume: bool) -> None:
    """Fail before any data is read."""
    if resume and out is None:
        raise UserError("--resume needs --out RUN, the folder of the run to continue.")
    if resume and out:
        read_config(out)
    elif out and out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Choose another --out, or add --resume.")


def create(out: Path | None, config: dict[str, Any], splits: Splits, script: Path | None) -> Path:
    folder = out or new_folder(config["name"])
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / SPLIT).touch(exist_ok=False)  # of two runs that race for a folder, one fails here
    except FileExistsError:
        raise UserError(f"Another run has just taken {folder}. Choose another --out.") from None
    files.write_json(folder / SPLIT, splits.record(), indent=None)
    if script:
        shutil.copyfile(script, folder / "script.py")
    files.write_json(folder / CONFIG, config)
    return folder


def take_up(folder: Path, config: dict[str, Any], splits: Splits) -> None:
    """Refuse a run that is not this one. If its data has only moved, note where it is now."""
    saved = read_config(folder)
    for name, now in config["settings"].items():
        then = saved["settings"].get(name, now)
        if then != now and name not in ("comment", "data"):  # data is judged by its content
            raise UserError(f"Cannot resume: {name} was {then} and is now {now}. Put it back.")
    same_images = files.read_json(folder / SPLIT) == splits.record()
    if not same_images or saved["class_names"] != config["class_names"]:
        raise UserError(
            f"Cannot resume: the images or labels differ from {saved['source']}'s then."
        )
    if saved["source"] != config["source"]:
        files.write_json(folder / CONFIG, saved | {"source": config["source"]})


@contextmanager
def open_log(folder: Path) -> Iterator[TextIO]:
    """The run's log, locked so that only one process writes the run."""
    with (folder / "log.txt").open("a", encoding="utf-8", buffering=1) as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another process is training {folder}. Stop it first.") from None
        except OSError:
            pass  # some network and cloud drives have no locks
        yield log


def new_folder(name: str) -> Path:
    """Make runs/NAME/TIME, with a number after it if another run has that second."""
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in count(1):
        folder = Path("runs", name, stamp if attempt == 1 else f"{stamp}_{attempt}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        return folder
    raise AssertionError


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
