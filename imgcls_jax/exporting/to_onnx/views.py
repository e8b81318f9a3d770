"""A tensor of the stored graph, held in whichever order of axes ONNX last needed.

JAX has channels last and ONNX has them first. Transposing, broadcasting, and adding or dropping an
axis of size 1 only rename a view's axes, so nothing is moved between one convolution and the next.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from imgcls_jax.exporting.to_onnx.ops import (
    BATCH,
    Op,
    Shape,
    Value,
    emit,
    integers,
    is_batch,
    reshaped,
    transposed,
)

Order = Sequence[int | None]


@dataclass(frozen=True)
class View:
    """`axes` says which axis of `shape` each of the value's is. It is broadcast along others."""

    value: Value
    axes: tuple[int | None, ...]  # None for those of size 1
    shape: Shape

    @classmethod
    def of(cls, value: Value, order: Order | None = None, shape: Shape | None = None) -> "View":
        order = range(len(value.shape)) if order is None else order
        order = order[len(order) - len(value.shape) :]
        axes = tuple(None if n == 1 else axis for axis, n in zip(order, value.shape, strict=True))
        return cls(value, axes, value.shape if shape is None else shape)

    @property
    def present(self) -> list[int]:
        return [axis for axis in self.axes if axis is not None]

    @property
    def is_constant(self) -> bool:
        return isinstance(self.value, np.ndarray)

    def renamed(self, new_axes: Sequence[int] | dict[int, int], shape: Shape) -> "View":
        return View(self.value, tuple(x if x is None else new_axes[x] for x in self.axes), shape)

    def order_with(self, axes: Iterable[int]) -> list[int | None]:
        """An order that has those axes too. It is the present one if that has room."""
        missing = sorted(set(axes) - set(self.axes))
        if len(missing) > self.axes.count(None):
            return [*sorted({*self.present, *missing})]
        return [missing.pop() if x is None and missing else x for x in self.axes[::-1]][::-1]

    def arranged(self, order: Order) -> Value:
        """With size 1 along each axis that it does not have."""
        wanted = [self.axes.index(axis) for axis in order if axis in self.present]
        units = [place for place, axis in enumerate(self.axes) if axis is None]
        if len(order) == len(self.axes):
            places = (wanted.pop(0) if axis in self.present else units.pop(0) for axis in order)
            return transposed(self.value, places)
        # Axes of size 1 are dropped first, since they would slow ONNX Runtime's Transpose.
        value = reshaped(self.value, (self.shape[axis] for axis in self.present))
        value = transposed(value, (self.present.index(x) for x in order if x in self.present))
        return reshaped(value, (self.shape[x] if x in self.present else 1 for x in order))  # type: ignore[index]

    def grouped(self, *groups: Sequence[int]) -> Value:
        """With one axis for each group of axes."""
        value = self.arranged([axis for group in groups for axis in group if self.shape[axis] > 1])
        return reshaped(value, (math.prod(self.shape[x] for x in group) for group in groups))


def elementwise(type: str, views: Sequence[View], shape: Shape, **options: object) -> View:
    """In the order of the largest operand that is no constant."""
    largest = max(views, key=lambda x: (not x.is_constant, math.prod(x.value.shape)))
    order = largest.order_with(axis for view in views for axis in view.present)
    values = []
    for view in views:
        value = view.arranged(order)
        while view.is_constant and value.shape[:1] == (1,):  # ONNX Runtime looks for plain vectors
            value = value[0, ...]  # type: ignore[index]
        values.append(value)
    return View.of(emit(type, *values, **options), order, shape)  # type: ignore[arg-type]


def expanded(view: View, images: Op) -> View:
    """With all its axes, and no longer only broadcast. `images` tells the batch's size."""
    long = [axis for axis, n in enumerate(view.shape) if n > 1]
    if len(long) == len(view.present):
        return view
    order = view.order_with(long)
    shape = tuple(1 if axis is None else view.shape[axis] for axis in order)
    sides = integers(n // BATCH if is_batch(n) else n for n in shape)
    if any(map(is_batch, shape)):
        n = emit("Shape", images, shape=(1,), dtype=sides.dtype, end=1)
        along = np.array(list(map(is_batch, shape)))
        sides = emit("Add", emit("Mul", n, sides * along), sides * ~along)
    return View.of(emit("Expand", view.arranged(order), sides, shape=shape), order, view.shape)
