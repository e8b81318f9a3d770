"""An experiment's programs, compiled for H100s that exist only as a description."""

import re
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

from imgcls_jax.inference.batches import inference_batch_size
from imgcls_jax.inference.graph import export_graph, load_graph
from imgcls_jax.runtime import cluster, devices
from imgcls_jax.training.epoch_runner import STATE_COPIES
from imgcls_jax.training.loader import DeviceLoader, StreamingLoader
from imgcls_jax.training.multi_step import Data, MultiStep, Totals
from imgcls_jax.training.precise_bn import make_averaging_step
from imgcls_jax.training.trainer import make_trainer

DESCRIPTION = Path(__file__).parent / "compiled" / "h100.txtpb"
DATA = {  # the training images' shape, and the classes
    "cifar10": ((50_000, 32, 32, 3), 10),
    "cifar100": ((50_000, 32, 32, 3), 100),
    "mnist": ((60_000, 28, 28, 1), 10),
    "fashion_mnist": ((60_000, 28, 28, 1), 10),
    "fashion_mnist_sample": ((5000, 28, 28, 1), 10),
    "landmarks/*.tfrecord": ((2000, 256, 256, 3), 12),
    "photos": ((800, 192, 192, 3), 5),
}


class Instruction(NamedTuple):
    dtype: str  # of its first result
    operation: str
    operands: list[str]  # their dtypes
    text: str

    @property
    def shape(self):
        return [int(side) for side in re.findall(r"\d+", self.text.partition("]")[0])]

    @property
    def is_convolution(self):
        return self.operation == "convolution" or "__cudnn$conv" in self.text


def instructions(compiled):
    """Those of the optimised program, in every computation and fusion."""
    lines = re.findall(
        r"^\s+(?:ROOT )?(%\S+) = \(*(\w*)(.*? ([a-z][\w-]*)\((.*?)\).*)$", compiled.as_text(), re.M
    )
    dtypes = {name: dtype for name, dtype, *_ in lines}
    return [
        Instruction(dtype, operation, [dtypes.get(x) for x in re.findall(r"%[\w.-]+", given)], text)
        for _, dtype, text, operation, given in lines
    ]


class Programs:
    def __init__(self, experiment, gpus=1):
        topology = topologies.get_topology_desc(
            platform="cuda", topology=f"1x1x{gpus}", target_config=DESCRIPTION.read_text()
        )
        self.target = devices.Target(tuple(topology.devices), accelerator=True, memory=60 * 2**30)
        (count, *image_shape), classes = DATA[experiment.data]
        self.shape = (round(count * (1 - experiment.validation)), *image_shape)
        images, labels = np.broadcast_to(np.uint8(0), self.shape), np.zeros(self.shape[0], np.int32)
        self.trainer = make_trainer(experiment, images, labels, classes)
        self.state = self.trainer.initial_state(skip_initialise=True)

    def placed(self, tree, *axes):
        def place(array):
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=cluster.sharding(*axes))

        with devices.compile_for(self.target):
            return jax.tree.map(place, tree)

    def batches(self, steps, size):
        images = jax.ShapeDtypeStruct((steps, size, *self.shape[1:]), np.uint8)
        return self.placed(images, None, "batch")

    @cached_property
    def calls(self):
        with devices.compile_for(self.target):
            return MultiStep(self.trainer, self.placed(self.state))

    @property
    def reserved_bytes(self):
        return self.calls.scratch_bytes + STATE_COPIES * sum(
            x.nbytes for x in jax.tree.leaves(self.state)
        )

    def training(self, *, streamed=False, **options):
        trainer, images = self.trainer, self.placed(jax.ShapeDtypeStruct(self.shape, np.uint8))
        if streamed:
            images = self.batches(self.calls.length, trainer.batch_size)
        totals = Totals(dict.fromkeys(self.calls.names, np.float32(0)), np.int32(0))
        data = Data(images, *self.placed((trainer.labels, trainer.order(0))))
        with devices.compile_for(self.target):
            call = self.calls.compiled((StreamingLoader if streamed else DeviceLoader).pick)
            return call.lower(*self.placed((self.state, totals)), data, 1).compile(options)

    def averaging(self):
        variables = self.placed(self.state.variables)
        images = jax.ShapeDtypeStruct((self.trainer.batch_size, *self.shape[1:]), np.float32)
        images = self.placed(images, "batch")
        with devices.compile_for(self.target):
            step = make_averaging_step(self.trainer)
            return step.lower(variables["batch_stats"], variables, images, 0).compile()

    def graph(self):
        """Written on a CPU, as a run that is brought to a GPU would be."""
        experiment, model, weights = (
            self.trainer.experiment,
            self.trainer.model,
            self.state.variables,
        )
        if experiment.finalize:
            model, weights = experiment.finalize(model, weights)
        stored = export_graph(model, weights, self.shape[1:], experiment.pixel_range)
        with devices.compile_for(self.target):
            size = inference_batch_size(self.shape[1:])
            images = jax.ShapeDtypeStruct((size, *self.shape[1:]), np.uint8)
            forward = jax.jit(load_graph(stored))
            return forward.lower(*self.placed((weights, images))).compile()
