"""The model as it would be scored now, run through the graph that the run stores."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.core
import flax.linen as nn
import jax
import numpy as np

from imgcls_jax.data.splitting import Splits
from imgcls_jax.errors import NotFinite, UserError
from imgcls_jax.inference.batches import classify_batches, inference_batch_size, padded_batches
from imgcls_jax.inference.graph import Forward, Graph, export_graph, load_graph
from imgcls_jax.runtime import cluster
from imgcls_jax.training.loader import cache_on_device
from imgcls_jax.training.metric_checks import digest_of_metrics, lower_is_better
from imgcls_jax.training.precise_bn import make_precise_bn
from imgcls_jax.training.state import TrainState
from imgcls_jax.training.trainer import Trainer

PROBED_IMAGES = 4

Weights = dict[str, Any]


class Validator:
    """Images that it needs after every epoch stay on the device, if they fit in `room()` bytes.

    Attributes:
        graph: The inference graph, which the run stores.
        lower_is_better: For the metric that chooses the checkpoint.
        metrics_digest: By which a resume notices an edit to a validation metric.
    """

    def __init__(
        self, trainer: Trainer, state: TrainState, splits: Splits, room: Callable[[], int]
    ) -> None:
        self._trainer, self._images = trainer, splits.validation
        about_metrics = trainer.experiment, self._images.labels, trainer.num_classes
        self.metrics_digest = digest_of_metrics(*about_metrics)
        self.lower_is_better = lower_is_better(*about_metrics)
        self._precise_bn = make_precise_bn(trainer, room)
        share = self._images.select(cluster.process_shard(len(self._images)))
        # One size for both uses, so that the graph is compiled once.
        size = inference_batch_size(trainer.image_shape, len(share) or len(splits.test))
        size, self._labels = max(size, PROBED_IMAGES), share.labels
        self._batches = cache_on_device(
            lambda: map(jax.device_put, padded_batches(share, size)),
            len(share) * math.prod(trainer.image_shape),
            room,
        )
        self._probed = min(PROBED_IMAGES, len(splits.train))
        self._probe_batch = jax.device_put(next(padded_batches(splits.train, size)))
        self._model, weights = self._finalize(state.variables)
        self.graph = self._export(self._model, weights)
        self._forward = self._load(self.graph)

    def weights(self, state: TrainState, *, precise_bn: bool) -> Weights:
        """The graph's arguments."""
        variables = state.eval_variables
        if precise_bn:
            epoch = max(int(state.step) - 1, 0) // self._trainer.steps_per_epoch
            variables = self._precise_bn(variables, epoch)
        model, weights = self._finalize(variables)
        if not _are_equal(model, self._model) and self._export(model, weights) != self.graph:
            raise UserError(
                "finalize gave another model than before training. Keep all that depends on the "
                "weights in the variables that it returns."
            )
        return weights

    def measure(self, weights: Weights, step: int) -> dict[str, float]:
        """The loss, the accuracy and each metric, if there are validation images."""
        images, experiment = self._images, self._trainer.experiment
        if not len(images):
            return {}
        names = "loss", "accuracy", *experiment.metrics

        def per_image(logits: np.ndarray, at: slice) -> np.ndarray:
            wanted = self._labels[at]
            pair = jax.device_put(logits), jax.nn.one_hot(wanted, logits.shape[1])
            loss, *others = (f(*pair) for f in (self._trainer.loss, *experiment.metrics.values()))
            kept = [logits] if experiment.validation_metrics else []  # they can be large
            return np.column_stack([loss, logits.argmax(1) == wanted, *others, *kept])

        classify = partial(self._forward, weights)
        shard = classify_batches(classify, self._batches(), len(self._labels), per_image)
        values, logits = np.split(cluster.gather_shards(shard, len(images)), [len(names)], axis=1)
        means = dict(zip(names, values.T.astype(float, order="C").mean(1).tolist(), strict=True))
        _check_finite(means["loss"], step)
        for name, metric in experiment.validation_metrics.items():
            means[name] = float(metric(logits.copy(), images.labels.copy()))
        return means

    def check_logits(self, state: TrainState) -> None:
        """A loss would take the softmax of probabilities again, and so be wrong."""
        outputs = np.asarray(self._forward(self._finalize(state.variables)[1], self._probe_batch))
        if (outputs >= 0).all() and np.allclose(outputs.sum(1), 1, atol=1e-4):
            raise UserError(
                "The model ends in a softmax: its outputs are probabilities. Remove that softmax "
                "and return the logits. The loss and imgcls predict apply it themselves."
            )

    def probe(self, weights: Weights, step: int) -> list[list[float]]:
        """Logits of a few training images, by which a resume knows that it has the same model."""
        logits = np.asarray(self._forward(weights, self._probe_batch))[: self._probed, :100]
        _check_finite(logits, step)
        return logits.tolist()

    def _export(self, model: nn.Module, weights: Weights) -> Graph:
        trainer = self._trainer
        return export_graph(model, weights, trainer.image_shape, trainer.experiment.pixel_range)

    def _load(self, graph: Graph) -> Forward:
        return load_graph(graph)

    def _finalize(self, variables: Weights) -> tuple[nn.Module, Weights]:
        model, variables = self._trainer.model, cluster.local_copy(variables)
        if finalize := self._trainer.experiment.finalize:
            model, variables = finalize(model, variables)
        # Plain dicts of arrays, which is what comes back from a checkpoint.
        return model, flax.core.unfreeze(nn.meta.unbox(variables))


def _are_equal(model: nn.Module, other: nn.Module) -> bool:
    try:
        return model == other
    except ValueError:  # a field is an array
        return False


def _check_finite(outputs: Any, step: int) -> None:
    if not np.isfinite(outputs).all():
        raise NotFinite("The model's outputs", step)
