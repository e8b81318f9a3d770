"""ONNX operations as Python objects. One whose inputs are all constant is computed at once."""

import hashlib
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

OPSET = 20  # the first with Gelu
IR_VERSION = 9  # of that opset, so that runtimes from 2024 on read the file
BATCH = 10_007  # stands for the batch's size. It is a prime, and so no factor of another side.

Shape = tuple[int, ...]


@dataclass(eq=False)
class Op:
    type: str
    inputs: list[Any]
    shape: Shape
    dtype: np.dtype
    attributes: dict[str, Any] = field(default_factory=dict)


Value = Op | np.ndarray


def emit(
    type: str, *inputs: Value, shape: Shape | None = None, dtype: Any = None, **attributes: Any
) -> Any:
    """By default its shape is the inputs' broadcast, and its dtype the last one's."""
    if all(isinstance(x, np.ndarray) for x in inputs):
        names = [str(place) for place in range(len(inputs))]
        node = helper.make_node(type, names, ["result"], **attributes)
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(node, opsets={"": OPSET})
            (result,) = evaluator.run(None, dict(zip(names, inputs, strict=True)))
        return np.asarray(result)
    if shape is None:
        return Op(type, [*inputs], _broadcast(inputs), dtype or inputs[-1].dtype, attributes)
    return Op(type, [*inputs], tuple(shape), dtype or inputs[0].dtype, attributes)


def _broadcast(inputs: tuple[Value, ...]) -> Shape:
    return np.broadcast_shapes(*(x.shape for x in inputs))


def integers(values: Any) -> np.ndarray:
    return np.array(list(values), np.int64)


def is_batch(side: int) -> bool:
    return side > 0 and side % BATCH == 0


def reshaped(x: Value, shape: Any) -> Value:
    if x.shape == (shape := tuple(shape)):
        return x
    if isinstance(x, np.ndarray):
        return x.reshape(shape)
    x = x.inputs[0] if x.type == "Reshape" else x
    return emit("Reshape", x, integers(-1 if is_batch(n) else n for n in shape), shape=shape)


def transposed(x: Value, order: Any) -> Value:
    if (order := list(order)) == sorted(order):
        return x
    return emit("Transpose", x, shape=tuple(x.shape[axis] for axis in order), perm=order)


def in_order(output: Op) -> list[Op]:
    """Those that `output` needs, each after its inputs."""
    needs: dict[Op, list[Op]] = {}
    waiting = [output]
    while waiting:
        if (op := waiting.pop()) not in needs:
            needs[op] = [x for x in op.inputs if isinstance(x, Op)]
            waiting += needs[op]
    return list(TopologicalSorter(needs).static_order())


def to_model(images: Op, logits: Op) -> onnx.ModelProto:
    names = {images: "images", logits: "logits"}
    nodes = []
    constants: dict[tuple, onnx.TensorProto] = {}  # by content, so that a shared weight stays one

    def name_of(value: Value) -> str:
        if isinstance(value, Op):
            return names.setdefault(value, f"{value.type}_{len(names)}")
        key = value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
        if key not in constants:
            constants[key] = numpy_helper.from_array(value, f"constant_{len(constants)}")
        return constants[key].name

    def described(op: Op) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(op.dtype))
        return helper.make_tensor_value_info(names[op], kind, ["n", *op.shape[1:]])

    for op in in_order(logits):
        if op is not images:
            inputs, name = list(map(name_of, op.inputs)), name_of(op)
            nodes.append(helper.make_node(op.type, inputs, [name], name, **op.attributes))
    ends = [described(images)], [described(logits)]
    graph = helper.make_graph(nodes, "model", *ends, list(constants.values()))
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
