"""A run as it is read from its folder. Opening one executes no Python from it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Float, Shaped, UInt8

from imgcls_jax.data.record import Record
from imgcls_jax.errors import UserError
from imgcls_jax.inference.batches import compute_logits
from imgcls_jax.inference.embedding import load_embedder
from imgcls_jax.inference.fitting import fitted
from imgcls_jax.inference.graph import Forward, Graph, load_graph
from imgcls_jax.options import Fit, ReadOptions
from imgcls_jax.run_folder import checkpoints
from imgcls_jax.run_folder.reading import (
    CHECKPOINTS,
    CONFIG,
    GRAPH,
    WRAPPED_GRAPH,
    fit_of,
    read_config,
    read_graph,
    read_result,
    read_split,
    read_trained,
)
from imgcls_jax.runtime import files
from imgcls_jax.runtime.gradients import refuse_gradient

NO_GRADIENT = (
    "A saved run's classify has no gradient. Give it jax.lax.stop_gradient(images), or, to "
    "differentiate, call the model itself: model.apply(run.variables, images, train=False)."
)

_used: ContextVar[set[Path] | None] = ContextVar("used", default=None)


class _UnreadableGraph(UserError):
    pass


@dataclass(frozen=True)
class Run:
    """A run's best checkpoint, with its settings and history. `run` and `open_run` give one.

    Attributes:
        folder: Where the run is stored.
        config: The contents of config.json: settings, class names, library versions and device.
    """

    folder: Path
    config: dict[str, Any] = field(repr=False)
    _progress: checkpoints.Progress = field(repr=False)
    _weights: dict[str, Any] = field(repr=False)

    @property
    def history(self) -> list[checkpoints.Row]:
        """A row for each epoch, as in metrics.csv."""
        return self._progress.history

    @property
    def best(self) -> checkpoints.Row:
        """The row of the epoch that is scored."""
        assert self._progress.best
        return self._progress.best

    @property
    def variables(self) -> dict[str, Any]:
        """The best checkpoint's weights, for `model.apply`."""
        self._note_use()
        return self._weights

    @property
    def inference_variables(self) -> dict[str, Any]:
        """Those that are counted and exported: `variables`, less any that only training uses."""
        if "graph" not in self.config:  # formats 1 and 2 were scored with all of them
            return self._weights
        pairs = enumerate(sorted(flatten_dict(self._weights).items()))  # in the order of a pytree
        return unflatten_dict(dict(pair for place, pair in pairs if place in self.graph.arguments))

    @property
    def class_names(self) -> tuple[str, ...]:
        """In the order of the logits."""
        return tuple(self.config["class_names"])

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Height, width and channels."""
        height, width, channels = self.config["preprocessing"]["image_shape"]
        return height, width, channels

    @property
    def fit(self) -> Fit:
        """How an image of another shape gets `image_shape`: "stretch", "crop" or "pad"."""
        return fit_of(self.config)

    @property
    def result(self) -> dict[str, Any]:
        """result.json, which a run has once it has finished."""
        return read_result(self.folder, self._progress)

    @property
    def record(self) -> Record:
        """split.json, which says which images it trained, validated and was tested on."""
        return read_split(self.folder, self._progress)

    def reading_with(self, reading: ReadOptions | None) -> ReadOptions:
        """How to read more data for this run.

        Args:
            reading: The caller's options, if any.

        Returns:
            The run's own keys, unless `reading` names any. `skip_bad` must be asked for again.
        """
        reading, own = reading or ReadOptions(), self.config["settings"]["reading"]
        if replace(reading, skip_bad=False) != ReadOptions():
            return reading
        known: dict[str, Any] = {x.name: own.get(x.name) for x in fields(ReadOptions)}
        shape = own["raw_shape"] and tuple(own["raw_shape"])
        return replace(ReadOptions(**known), raw_shape=shape, skip_bad=reading.skip_bad)

    def logits(self, images: UInt8[np.ndarray, "n h w c"]) -> Float[np.ndarray, "n classes"]:
        """Classify one image or more, in batches.

        Args:
            images: Pixels from 0 to 255, each image of the run's `image_shape`.

        Returns:
            The logits, in the order of `class_names`.
        """
        return compute_logits(self.classify, self._checked(images))

    def embeddings(self, images: UInt8[np.ndarray, "n h w c"]) -> Float[np.ndarray, "n features"]:
        """Like `logits`, but stop before the last layer.

        Args:
            images: As for `logits`.

        Returns:
            The input of the model's last dense layer or convolution, averaged over any positions.
        """
        return compute_logits(self.embed, self._checked(images))

    def _checked(self, images: np.ndarray) -> np.ndarray:
        if not len(images):
            raise UserError("Give at least one image. This array has none.")
        if images.dtype != np.uint8 or images.shape[1:] != self.image_shape:
            raise UserError(
                f"This run takes a batch of uint8 images of shape {self.image_shape}, "
                f"not {images.dtype} of shape {images.shape}."
            )
        return images

    def classify(self, batch: Shaped[Any, "n h w c"]) -> Float[jax.Array, "n classes"]:
        """Classify one batch. This also works inside a compiled training step, as for a teacher.

        Args:
            batch: uint8 pixels, or floats from 0 to 1 such as `batch.images`. They are resized to
                the run's `image_shape`. Each new shape is compiled again.

        Returns:
            The logits. They cannot be differentiated, since the stored graph takes uint8.
        """
        return self.forward(self._on_device, self._resized(batch))

    def embed(self, batch: Shaped[Any, "n h w c"]) -> Float[jax.Array, "n features"]:
        """Like `classify`, but stop before the last layer.

        Args:
            batch: As for `classify`.

        Returns:
            As for `embeddings`.
        """
        return self._embedder(self._on_device, self._resized(batch))

    def _resized(self, batch: Any) -> Any:
        self._note_use()
        if batch.ndim != 4 or batch.shape[3] != self.image_shape[2]:
            raise UserError(
                f"{self.folder} takes images of shape {self.image_shape}, not {batch.shape[1:]}."
            )
        if batch.dtype != np.uint8 or batch.shape[1:] != self.image_shape:
            pixels = batch * (255.0 if jnp.issubdtype(batch.dtype, jnp.floating) else 1.0)
            batch = fitted(refuse_gradient(pixels, NO_GRADIENT), self.image_shape, self.fit)
        return batch

    @cached_property
    def _embedder(self) -> Forward:
        return load_embedder(self.graph)

    @cached_property
    def _on_device(self) -> dict[str, Any]:
        with jax.ensure_compile_time_eval():  # it is kept, so it must not be a tracer
            return jax.device_put(self._weights)

    @cached_property
    def forward(self) -> Forward:
        """The stored graph: `(variables, images)` to logits."""
        return load_graph(self.graph)

    @cached_property
    def graph(self) -> Graph:
        """The stored StableHLO module, and how to call it."""
        path = self.folder / (GRAPH if "graph" in self.config else WRAPPED_GRAPH)
        try:
            graph = read_graph(path, self.config.get("graph"))
            takes, gives = graph.shapes()
        except PermissionError:
            raise
        except Exception as error:  # a parser fails wherever it happens to be
            raise _UnreadableGraph(
                f"{path} is damaged or missing. To write it anew, run the run's script with "
                "--resume."
            ) from error
        shapes = [*map(np.shape, jax.tree.leaves(self._weights)), (takes[-1][0], *self.image_shape)]
        if [list(shape) for i, shape in enumerate(shapes) if i in graph.arguments] != takes:
            raise files.damaged(self.folder, "its graph does not take its weights and image_shape")
        if gives[1:] != [count := len(self.class_names)]:
            cause = f"it names {count} classes, but the model has {gives[-1]} outputs"
            raise files.damaged(self.folder / CONFIG, cause)
        return graph

    def _repr_html_(self) -> str:
        from imgcls_jax.reports.notebook import of_run

        return of_run(self)

    def _note_use(self) -> None:
        if (used := _used.get()) is not None:
            used.add(self.folder)


def open_run(folder: str | Path) -> Run:
    """Open a saved run. This needs only its folder, and executes no Python from it.

    Args:
        folder: That of a run which has finished at least one epoch.

    Returns:
        Its best checkpoint, settings and history.

    Example:
        open_run("runs/quickstart/TIME").result["test_accuracy"]
    """
    folder = Path(folder).expanduser()
    config, progress = read_config(folder), read_trained(folder)
    assert progress.best
    weights = checkpoints.load_weights(folder / CHECKPOINTS, int(progress.best["step"]))
    run = Run(folder, config, progress, weights)
    with suppress(_UnreadableGraph):  # the weights can be had without it
        _ = run.forward  # checks that the files fit each other
    return run


@contextmanager
def noting_runs() -> Iterator[set[Path]]:
    """Yield a set, which gains the folder of each run whose weights or logits the block uses."""
    used: set[Path] = set()
    token = _used.set(used)
    try:
        yield used
    finally:
        _used.reset(token)
