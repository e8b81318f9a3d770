"""One operation of a StableHLO module, with its attributes and types as Python's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from imgcls_jax.errors import UserError
from imgcls_jax.exporting.to_onnx.ops import (
    BATCH,
    Op,
    Shape,
    emit,
    integers,
    is_batch,
)
from imgcls_jax.exporting.to_onnx.views import View, expanded

_DTYPES = {"i1": "bool", "bf16": "float32", "f16": "float32"}


@dataclass(frozen=True)
class Call:
    """An operation, with what has been made of its operands."""

    op: Any
    views: list[View]
    images: Op

    def __getitem__(self, attribute: str) -> Any:
        return self.op.attributes[attribute]

    def numbers(self, attribute: str, default: Any = ()) -> list:
        if attribute not in self.op.attributes:
            return list(default)
        is_dense = isinstance(self[attribute], ir.DenseElementsAttr)
        return array_of(self[attribute]).tolist() if is_dense else list(self[attribute])

    def constant(self, place: int) -> Any:
        if isinstance(failed := self.views[place], UserError):
            raise failed
        if not self.views[place].is_constant:
            raise self.unsupported(" that depends on the image")
        return self.full(place).arranged(range(len(self.views[place].shape))).tolist()  # type: ignore[union-attr]

    @property
    def shape(self) -> Shape:
        """An unknown side is the batch's, which some operations have merged with others."""
        sides = self.op.results[0].type.shape
        if self.op.name.endswith("dynamic_reshape"):
            return tuple(self.constant(1))
        batch = next((n for view in self.views for n in view.shape if is_batch(n)), BATCH)
        return tuple(batch if n < 0 else n for n in sides)

    @property
    def dtype(self) -> np.dtype:
        if "complex" in str(type := self.op.results[0].type):
            raise self.unsupported(" of complex numbers")
        return _dtype(type)

    def full(self, place: int = 0) -> View:
        return expanded(self.views[place], self.images)

    def along(self, axes: Sequence[int], type: str, inputs: Callable, **attributes: Any) -> View:
        """An operation on some axes, where they now lie. `inputs` gets their places."""
        order = (view := self.full()).order_with(axes)
        shape = tuple(1 if axis is None else self.shape[axis] for axis in order)
        others = inputs(integers(map(order.index, axes)))
        result = emit(type, view.arranged(order), *others, shape=shape, **attributes)
        return View.of(result, order, self.shape)

    def reduction(self) -> str:
        """The name of the one operation with which it combines values."""
        first, *others = self.op.regions[0].blocks[0]
        return first.name.removeprefix("stablehlo.") if len(others) == 1 else ""

    def unsupported(self, detail: str = "") -> UserError:
        name = self.op.name.removeprefix("stablehlo.")
        return UserError(
            f"The model has an operation that cannot be converted to ONNX: {name}{detail}. "
            "Write that part of the model another way, or export without --onnx."
        )


def _dtype(type: Any) -> np.dtype:
    name = str(type.element_type)
    spelled = name.replace("i", "int").replace("f", "float")
    return np.dtype(_DTYPES.get(name, spelled))


def widened(weight: Any) -> np.ndarray:
    array = np.asarray(weight)
    return array.astype(np.float32) if array.dtype.name.endswith("float16") else array


def array_of(dense: Any) -> np.ndarray:
    if dense.is_splat:
        return np.full(dense.type.shape, dense.get_splat_value().value, _dtype(dense.type))
    if _dtype(dense.type).kind == "b":
        return np.array(list(dense), bool).reshape(dense.type.shape)
    return widened(np.array(dense))
