"""A new head on a frozen pretrained backbone, whose features are computed only once.

The usual loop trains the head alone. It gets each image's features as one pixel with many channels.
What is validated, saved and scored is the whole network.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from imgcls_jax.data.dataset import Dataset, PixelFile
from imgcls_jax.data.splitting import Splits
from imgcls_jax.experiment import Experiment
from imgcls_jax.inference.batches import inference_batch_size, padded_batches
from imgcls_jax.inference.embedding import load_embedder
from imgcls_jax.inference.graph import Forward, Graph, export_graph
from imgcls_jax.models.named import Pretrained
from imgcls_jax.run_folder.checkpoints import checksum
from imgcls_jax.runtime import files, terminal
from imgcls_jax.training.state import TrainState
from imgcls_jax.training.trainer import make_trainer
from imgcls_jax.training.validation import Validator, Weights

AS_PIXELS = 255  # a batch divides by this again


def is_linear_probe(experiment: Experiment, model: nn.Module) -> bool:
    """Whether nothing can change an image's features, and nothing else needs its pixels."""
    others = experiment.augment, experiment.objective, experiment.initialise, experiment.finalize
    is_fixed = isinstance(model, Pretrained) and model.fixed_statistics and not model.keeps_head
    return is_fixed and tuple(experiment.frozen) == ("backbone/*",) and not any(others)


class Head(nn.Module):
    """It sees centred features of about unit length, so that one recipe suits every backbone."""

    num_classes: int
    centre: tuple[float, ...]
    spread: float

    @nn.compact
    def __call__(self, features: Array, *, train: bool) -> Array:
        # Variables, so that a run which resumes on another machine keeps the same ones.
        centre = self.variable("standard", "centre", jnp.array, self.centre).value
        spread = self.variable("standard", "spread", jnp.float32, self.spread).value
        dense = nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros, name="head")
        return dense((features[:, 0, 0] - centre) / spread)


def _folded(variables: Weights) -> dict[str, np.ndarray]:
    """A dense layer that gives the logits of `Head`."""
    head, standard = jax.device_get((variables["params"]["head"], variables["standard"]))
    kernel = head["kernel"] / standard["spread"]
    return {"kernel": kernel, "bias": head["bias"] - standard["centre"] @ kernel}


class LinearProbe:
    """Computes the features, and makes the trainer and the validator that work on them."""

    def __init__(self, experiment: Experiment, model: nn.Module, splits: Splits) -> None:
        shape, classes = splits.train.image_shape, len(splits.train.class_names)
        images = np.zeros((1, *shape), np.float32)
        self.weights = jax.jit(partial(model.init, train=False))(jax.random.key(0), images)
        self.graph = export_graph(model, self.weights, shape, experiment.pixel_range)
        self.splits = _with_features(splits, self.graph, self.weights)
        train = self.splits.train
        head = partial(Head, **_statistics(train))
        on_features = replace(
            experiment, model=head, frozen=(), pixel_range=(0, 1), precision="float32"
        )
        self.trainer = make_trainer(on_features, train, train.labels, classes)


class ProbeValidator(Validator):
    """Gives the whole network's weights and graph, but validates by the head alone."""

    def __init__(self, probe: LinearProbe, state: TrainState, room: Callable[[], int]) -> None:
        self._probe = probe
        super().__init__(probe.trainer, state, probe.splits, room)

    def _finalize(self, variables: Weights) -> tuple[nn.Module, Weights]:
        head, variables = super()._finalize(variables)
        whole, folded = self._probe.weights, _folded(variables)
        return head, whole | {"params": whole["params"] | {"head": folded}}

    def _export(self, model: nn.Module, weights: Weights) -> Graph:
        return self._probe.graph

    def _load(self, graph: Graph) -> Forward:
        return head_logits


def head_logits(weights: Weights, features: Any) -> Any:
    """What the whole network of `weights` gives for the images that have these features."""
    head = weights["params"]["head"]
    return np.asarray(features)[:, 0, 0] / AS_PIXELS @ head["kernel"] + head["bias"]


def _with_features(splits: Splits, graph: Graph, weights: Weights) -> Splits:
    """They are kept beside the decoded images, so other seeds, folds and rates start at once."""
    train, validation = splits.train, splits.validation
    rows, width = np.union1d(train.rows, validation.rows), len(weights["params"]["head"]["kernel"])
    key = files.digest_of(b"%d %b%b" % (checksum(weights), graph.module, rows.tobytes()))
    path = train.pixels.path.with_name(f"features-{key}.f32")
    if not path.is_file() or path.stat().st_size != 4 * width * len(rows):
        embed, images = load_embedder(graph), replace(train, rows=rows)
        size = inference_batch_size(train.image_shape, len(rows))
        with (
            files.atomic(path) as draft,
            draft.open("wb") as file,
            terminal.progress(len(rows)) as bar,
        ):
            for start, batch in zip(
                range(0, len(rows), size), padded_batches(images, size), strict=True
            ):
                file.write(AS_PIXELS * np.asarray(embed(weights, batch))[: len(rows) - start])
                bar(start, f"computing features: {start:,} of {len(rows):,} images")
    features = PixelFile(path, (1, 1, width), np.float32)
    train, validation = (
        replace(x, pixels=features, rows=np.searchsorted(rows, x.rows)) for x in (train, validation)
    )
    return replace(splits, train=train, validation=validation)


def _statistics(train: Dataset) -> dict[str, Any]:
    pieces = (x[:, 0, 0].astype(float) / AS_PIXELS for x in train.in_pieces())
    sums = (np.stack([x.sum(0), np.square(x).sum(0)]) for x in pieces)
    mean, square = reduce(np.add, sums) / len(train)
    spread = np.sqrt(np.sum(square - np.square(mean)).clip(1e-12))
    return {"centre": tuple(mean.tolist()), "spread": float(spread)}
