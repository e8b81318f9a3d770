"""The inference graph: uint8 images to logits, with weights as arguments and no Python inside."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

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


def export_graph(
    model: nn.Module,
    variables: dict[str, Any],
    image_shape: tuple[int, ...],
    pixel_range: tuple[float, float],
) -> bytes:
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
            return bytes(export_portably(forward, variables, images).serialize())
    except flax.errors.InvalidRngError as error:
        raise UserError(
            "The model draws random numbers when train is False. "
            "Give Dropout deterministic=not train."
        ) from error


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


def load_graph(serialized: bytes) -> Forward:
    compiled = jax.jit(jax.export.deserialize(bytearray(serialized)).call)
    return jax.disable_jit(False)(compiled)  # a stored graph has no eager form
