"""A stored graph to ONNX, one operation at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from imgcls_jax.errors import UserError
from imgcls_jax.exporting.to_onnx.call import Call, widened
from imgcls_jax.exporting.to_onnx.ops import (
    BATCH,
    Op,
    Shape,
    emit,
    transposed,
)
from imgcls_jax.exporting.to_onnx.table import TABLE
from imgcls_jax.exporting.to_onnx.views import View, expanded
from imgcls_jax.inference.graph import Graph


def translate(graph: Graph, weights: Sequence[Any], image_shape: Shape) -> tuple[Op, Op]:
    """The input and the output of an ONNX graph. `weights` are the leaves of the variables."""
    images = Op("Input", [], (BATCH, *image_shape), np.dtype(np.uint8))
    # Channels go first while they are bytes. Arithmetic along a last axis of 3 is slow.
    first = [0, 3, 1, 2]
    pixels = View.of(transposed(images, first), first, images.shape)
    given = [*(View.of(widened(weight)) for weight in weights), pixels]
    platform = np.array(graph.platforms.index("cpu"), np.int32)
    with make_ir_context() as context:
        module = stablehlo.deserialize_portable_artifact(context, graph.module)
        functions: Any = ir.SymbolTable(module.operation)
        arguments = [View.of(platform), *(given[place] for place in graph.arguments)]
        (logits,) = _run(functions["main"].body, arguments, {}, functions, images)
    if isinstance(logits, UserError):
        raise logits
    whole = expanded(logits, images).arranged([0, 1])
    return images, emit("Identity", whole)


def _run(region: Any, arguments: list[View], outer: dict, functions: Any, images: Op) -> list[View]:
    """Calls are inlined, branches chosen and loops unrolled, since none depends on the image."""
    *operations, ending = (block := region.blocks[0])
    known = outer | dict(zip(block.arguments, arguments, strict=True)) if arguments else outer
    run = partial(_run, functions=functions, images=images)
    for op in (x.operation for x in operations):
        call = Call(op, views := [known[x] for x in op.operands], images)
        name = op.name.removeprefix("stablehlo.")
        if name == "custom_call":
            name = call["call_target_name"].value
        if name in ("func.call", "composite"):
            callee = call["callee" if name == "func.call" else "decomposition"].value
            results = run(functions[callee].body, views, {})
        elif name == "case":
            results = run(op.regions[call.constant(0)], [], known)
        elif name == "while":
            results = views
            while Call(op, run(op.regions[0], results, known), images).constant(0):
                results = run(op.regions[1], results, known)
        elif name in ("optimization_barrier", "shape_assertion", "Sharding"):
            results = views[: len(op.results)]
        else:
            results = [_translated(call, name)] * len(op.results)
        known.update(zip(op.results, results, strict=True))
    return [known[x] for x in ending.operands]


def _translated(call: Call, name: str) -> Any:
    """A view, or an error that counts only if the logits need it. An RNN draws unused keys."""
    if failed := next((x for x in call.views if isinstance(x, UserError)), None):
        return failed
    if name not in TABLE:
        return call.unsupported(f" {name}" * call.op.name.endswith("custom_call"))
    try:
        return TABLE[name](call)
    except UserError as error:
        return error
