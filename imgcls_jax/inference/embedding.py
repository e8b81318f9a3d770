"""Embeddings from a stored graph, by cutting it short before its last layer."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo
from jaxtyping import Array

from imgcls_jax.errors import UserError
from imgcls_jax.inference.graph import STABLEHLO_VERSION, Forward, Graph, load_graph
from imgcls_jax.runtime import compiling

LAYERS = ("stablehlo.dot_general", "stablehlo.convolution")


def load_embedder(graph: Graph) -> Forward:
    """`(variables, images)` to the input of the last dense layer or convolution."""
    with make_ir_context() as context, ir.Location.unknown():
        module = stablehlo.deserialize_portable_artifact(context, graph.module)
        functions = ir.SymbolTable(module.operation)
        if not _cut_short(functions["main"], functions):
            raise UserError("The model has no dense layer or convolution, and so no embedding.")
        text = module.operation.get_asm(enable_debug_info=False)
    shortened = stablehlo.serialize_portable_artifact_str(str(text), STABLEHLO_VERSION)
    cut = dataclasses.replace(graph, module=shortened)
    forward, batch_axis = load_graph(cut), [side < 0 for side in cut.shapes()[1]].index(True)

    def embed(variables: dict[str, Any], images: Array) -> Array:
        inputs = jnp.moveaxis(forward(variables, images), batch_axis, 0).astype(jnp.float32)
        return inputs.reshape(len(images), -1, inputs.shape[-1]).mean(1)  # over any positions

    return compiling.jit(embed)


def _cut_short(function: Any, functions: ir.SymbolTable) -> bool:
    """Make `function` return what its last layer is given. False if it has no layer."""
    *operations, ending = function.entry_block.operations
    with ir.InsertionPoint(ending):
        inputs = (_input_of(operation, functions) for operation in reversed(operations))
        if (value := next((x for x in inputs if x is not None), None)) is None:
            return False
        func.ReturnOp([value])
    ending.erase()
    signature = ir.FunctionType.get(function.type.inputs, [value.type])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    function.attributes["res_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get()])
    return True


def _input_of(operation: Any, functions: ir.SymbolTable) -> Any:
    is_by_platform = operation.name == "stablehlo.case"  # a branch for each kind of device
    steps = list(operation.regions[0].blocks[0]) if is_by_platform else [operation]
    if any(step.name in LAYERS for step in steps):
        # Only the images' side has a batch of unknown size.
        operands = (x for step in steps for x in step.operands)
        return next((x for x in operands if not x.type.has_static_shape), None)
    if operation.name != "func.call":
        return None
    called: Any = functions[operation.callee.value]
    copy = called.clone(ip=ir.InsertionPoint(called))  # others may call it too
    if not _cut_short(copy, functions):
        copy.erase()
        return None
    ir.SymbolTable.set_symbol_name(copy, f"{operation.callee.value}_cut_short")
    return func.CallOp(copy, list(operation.operands)).result  # type: ignore[call-arg]
