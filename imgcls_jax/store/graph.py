"""The inference graph: uint8 images to logits, with weights as arguments and no Python inside."""

import dataclasses
import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import flatbuffers
import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from jaxtyping import Array, Float, UInt8

from imgcls_jax.batch import rescale
from imgcls_jax.errors import UserError
from imgcls_jax.layers import mode

STABLEHLO_VERSION = "1.13.0"  # the oldest supported jax reads this one
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

Forward = Callable[[dict[str, Any], UInt8[Any, "n h w c"]], Float[Array, "n classes"]]


@dataclasses.dataclass(frozen=True)
class Graph:
    """A StableHLO module, and how to call it. Its first argument is the platform's place."""

    module: bytes
    arguments: tuple[int, ...]  # which of the weights' leaves, and then the images, it takes
    platforms: tuple[str, ...]
    calling_convention: int  # the version of jax.export's
    wrapper: bytes = dataclasses.field(default=b"", compare=False)  # for `jax.export.deserialize`

    def describe(self) -> dict[str, Any]:
        return {
            "sha256": hashlib.sha256(self.module).hexdigest(),
            "arguments": list(self.arguments),
            "platforms": list(self.platforms),
            "calling_convention": self.calling_convention,
        }

    def shapes(self) -> tuple[list[list[int]], list[int]]:
        """Of its arguments and of its logits. The batch's size is negative."""
        with make_ir_context() as context:
            module = stablehlo.deserialize_portable_artifact(context, self.module)
            main: Any = ir.SymbolTable(module.operation)["main"]
            return [list(x.shape) for x in main.type.inputs[1:]], list(main.type.results[0].shape)


def export_graph(
    model: nn.Module,
    variables: dict[str, Any],
    image_shape: tuple[int, ...],
    pixel_range: tuple[float, float],
) -> Graph:
    def classify(variables: dict[str, Any], image: Array) -> Array:
        pixels = rescale(image[None] / 255, pixel_range)
        logits: Any = model.apply(variables, pixels, train=False)
        return logits[0].astype(jnp.float32)

    # Mapped over single images, so that no prediction can depend on the rest of its batch, and the
    # model never meets a symbolic batch size.
    forward = jax.vmap(classify, in_axes=(None, 0))
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *image_shape), jnp.uint8)
    try:
        with mode.portable(), without_debugging():
            exported = export_portably(forward, variables, images)
    except flax.errors.InvalidRngError as error:
        raise UserError(
            "The model draws random numbers when train is False. "
            "Give Dropout deterministic=not train."
        ) from error
    kept, convention = exported.module_kept_var_idx, exported.calling_convention_version
    wrapper = bytes(exported.serialize())
    return Graph(exported.mlir_module_serialized, tuple(kept), PLATFORMS, convention, wrapper)


def export_portably(function: Callable[..., Array], *arguments: Any) -> jax.export.Exported:
    """For every platform and every supported jax, from the arguments' shapes alone."""
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
    # "highest" keeps a GPU from rounding to TensorFloat-32, and so agreeing less with a CPU.
    with jax.default_matmul_precision("highest"), jax.disable_jit(False):
        exported = jax.export.export(jax.jit(function), platforms=PLATFORMS)(*shapes)
    with make_ir_context():  # debug information would name the author's files and folders
        text = ir.Module.parse(exported.mlir_module()).operation.get_asm(enable_debug_info=False)
    pinned = stablehlo.serialize_portable_artifact_str(str(text), STABLEHLO_VERSION)
    return dataclasses.replace(exported, mlir_module_serialized=pinned)


def without_debugging() -> AbstractContextManager[Any]:
    """A graph cannot call back into Python, and a debugging line should not prevent a run."""
    silent = dict.fromkeys(("print", "callback", "breakpoint"), lambda *args, **options: None)
    return patch.multiple(jax.debug, **silent)  # type: ignore[call-overload]


def load_graph(graph: Graph) -> Forward:
    """JAX reads its own wrapper for only six months, so this makes a fresh one for the module."""
    classes = graph.shapes()[1][1]

    def stand_in(variables: dict[str, Any], images: Array) -> Array:
        return jnp.zeros((images.shape[0], classes), jnp.float32)

    def forward(variables: dict[str, Any], images: Array) -> Array:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), variables)
        batch = jax.ShapeDtypeStruct(
            (*jax.export.symbolic_shape("n"), *images.shape[1:]), jnp.uint8
        )
        export = jax.export.export(jax.jit(stand_in, keep_unused=True), platforms=graph.platforms)
        return dataclasses.replace(
            export(shapes, batch),
            mlir_module_serialized=graph.module,
            module_kept_var_idx=graph.arguments,
            calling_convention_version=graph.calling_convention,
        ).call(variables, images)

    return jax.disable_jit(False)(jax.jit(forward))  # a stored graph has no eager form


def unwrap(wrapper: bytes) -> Graph:
    """Formats 1 and 2 have only the flatbuffer that jax 0.10 to 0.12 write. These are its slots."""
    numbers = flatbuffers.number_types
    table = flatbuffers.table.Table(wrapper, int.from_bytes(wrapper[:4], "little"))
    module = table.GetVectorAsNumpy(numbers.Uint8Flags, table.Offset(30)).tobytes()
    kept = table.GetVectorAsNumpy(numbers.Uint16Flags, table.Offset(34)).tolist()
    return Graph(module, tuple(kept), PLATFORMS, table.GetSlot(32, 0, numbers.Uint16Flags))
