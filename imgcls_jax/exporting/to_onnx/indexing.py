"""Reading and writing elements at places that do not depend on the image, as one Gather."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jaxlib.mlir.dialects import stablehlo

from imgcls_jax.exporting.to_onnx.call import Call
from imgcls_jax.exporting.to_onnx.ops import emit, is_batch
from imgcls_jax.exporting.to_onnx.views import View


def _rearranged(call: Call, sources: Sequence[int], move: Callable[..., Any]) -> View:
    """Elements of some operands, moved to places that are known.

    `move` does to one image what the operation does. Given each element's number, it shows where
    each comes from.
    """
    batch = [axis for axis, n in enumerate(call.shape) if is_batch(n)]
    rows = []
    numbers: list[np.ndarray] = []
    for view in map(call.full, sources):
        own = [axis for axis, n in enumerate(view.shape) if is_batch(n)]
        if len(own) != len(batch):
            raise call.unsupported(" that depends on the image")
        start, shape = sum(x.size for x in numbers), _for_one_image(view.shape)
        numbers.append(start + np.arange(math.prod(shape), dtype=np.int32).reshape(shape))
        rows.append(view.grouped(own, [x for x in range(len(shape)) if x not in own]))
    shape = rows[0].shape[0], sum(x.size for x in numbers)
    joined = emit("Concat", *rows, shape=shape, axis=1) if len(rows) > 1 else rows[0]
    others = [axis for axis, n in enumerate(call.shape) if n > 1 and axis not in batch]
    places = np.reshape(np.asarray(move(*numbers), np.int64), [call.shape[x] for x in others])
    picked = emit("Gather", joined, places, shape=(shape[0], *places.shape), axis=1)
    return View.of(picked, [next(iter(batch), None), *others], call.shape)


def _for_one_image(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(1 if is_batch(n) else n for n in shape)


def _indices(call: Call, vector_axis: int) -> np.ndarray:
    view = call.views[1]
    if not view.is_constant:
        raise call.unsupported(" that depends on the image")
    value: Any = view.arranged(range(len(view.shape)))
    indices = np.broadcast_to(value, _for_one_image(view.shape))
    return indices[..., None] if vector_axis == indices.ndim else indices


def gather(call: Call) -> View:
    d = stablehlo.GatherDimensionNumbers(call["dimension_numbers"])
    numbers = lax.GatherDimensionNumbers(
        *map(tuple, (d.offset_dims, d.collapsed_slice_dims, d.start_index_map)),
        *map(tuple, (d.operand_batching_dims, d.start_indices_batching_dims)),
    )
    sizes = _for_one_image(call.numbers("slice_sizes") or call.constant(2))
    indices = _indices(call, d.index_vector_dim)
    return _rearranged(call, [0], lambda x: lax.gather(x, indices, numbers, sizes, mode="clip"))


def scatter(call: Call) -> View:
    if len(call.op.regions[0].blocks[0].operations) > 1:
        raise call.unsupported(" other than .at[].set")
    d = stablehlo.ScatterDimensionNumbers(call["scatter_dimension_numbers"])
    numbers = lax.ScatterDimensionNumbers(
        *map(
            tuple, (d.update_window_dims, d.inserted_window_dims, d.scattered_dims_to_operand_dims)
        ),
        *map(tuple, (d.input_batching_dims, d.scatter_indices_batching_dims)),
    )
    indices = _indices(call, d.index_vector_dim)
    return _rearranged(call, [0, 2], lambda x, new: lax.scatter(x, indices, new, numbers))


def dynamic_update_slice(call: Call) -> View:
    starts = list(map(call.constant, range(2, len(call.views))))
    return _rearranged(call, [0, 1], lambda x, new: lax.dynamic_update_slice(x, new, starts))
