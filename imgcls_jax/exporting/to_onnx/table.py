"""The ONNX for each StableHLO operation. To support another, add it to TABLE."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from jaxlib.mlir.dialects import stablehlo
from onnx import TensorProto, helper

from imgcls_jax.exporting.to_onnx import indexing
from imgcls_jax.exporting.to_onnx.call import Call, array_of
from imgcls_jax.exporting.to_onnx.ops import emit, integers, is_batch, reshaped
from imgcls_jax.exporting.to_onnx.views import View, elementwise

_COMPARISONS = {"EQ": "Equal", "LT": "Less", "LE": "LessOrEqual", "GT": "Greater"}
_COMPARISONS |= {"GE": "GreaterOrEqual", "NE": "Equal"}
_REDUCTIONS = {"add": "ReduceSum", "maximum": "ReduceMax", "minimum": "ReduceMin"}
_REDUCTIONS |= {"multiply": "ReduceProd", "or": "ReduceMax", "and": "ReduceMin"}


def _each(*steps: str | tuple[str, float], **options: Any) -> Callable[[Call], View]:
    """Elementwise operations in turn. A number is a second operand."""

    def rule(call: Call) -> View:
        views = call.views
        for step in steps:
            type, *numbers = (step,) if isinstance(step, str) else step
            more = [View.of(np.array(x, call.dtype)) for x in numbers]
            views = [elementwise(type, [*views, *more], call.shape, **options)]
        return views[0]

    return rule


def _constant(call: Call) -> View:
    if "bf16" in str(call["value"].type) and not call["value"].is_splat:
        raise call.unsupported(" in bfloat16")
    return View.of(array_of(call["value"]))


def _convert(call: Call) -> View:
    if call.views[0].value.dtype == call.dtype:
        return call.views[0]
    return _each("Cast", dtype=call.dtype, to=helper.np_dtype_to_tensor_dtype(call.dtype))(call)


def _compare(call: Call) -> View:
    direction = stablehlo.ComparisonDirectionAttr(call["comparison_direction"]).value
    return _each(_COMPARISONS[direction], *["Not"] * (direction == "NE"), dtype=call.dtype)(call)


def _clamp(call: Call) -> View:
    low, x, high = call.views
    return elementwise("Min", [elementwise("Max", [x, low], call.shape), high], call.shape)


def _iota(call: Call) -> View:
    axis = call["iota_dimension"].value
    if is_batch(call.shape[axis]):
        raise call.unsupported(" over the batch")
    return View.of(np.arange(call.shape[axis], dtype=call.dtype), [axis], call.shape)


def _reshape(call: Call) -> View:
    view, shape = call.views[0], call.shape
    old, new = ([axis for axis, n in enumerate(x) if n > 1] for x in (view.shape, shape))
    if [view.shape[x] for x in old] == [shape[x] for x in new]:
        return view.renamed(dict(zip(old, new, strict=True)), shape)
    return View.of(reshaped(call.full().arranged(old), (shape[x] for x in new)), new, shape)


def _slice(call: Call) -> View:
    name, whole = call.op.name, call.views[0].shape
    if "real_dynamic" in name:
        starts, ends, steps = map(call.constant, (1, 2, 3))
    elif "dynamic" in name:  # whose starts are clamped
        wanted = enumerate(zip(whole, call.shape, strict=True), start=1)
        starts = [min(max(0, call.constant(place)), n - size) for place, (n, size) in wanted]
        ends, steps = np.add(starts, call.shape), [1] * len(whole)
    else:
        starts, ends, steps = map(call.numbers, ("start_indices", "limit_indices", "strides"))
    if not (axes := [axis for axis, n in enumerate(whole) if n != call.shape[axis]]):
        return call.views[0]
    starts, ends, steps = (integers(x)[axes] for x in (starts, ends, steps))
    return call.along(axes, "Slice", lambda places: (starts, ends, places, steps))


def _reverse(call: Call) -> View:
    axes = call.numbers("dimensions")
    last, beyond = integers([-1] * len(axes)), integers([-(2**62)] * len(axes))
    return call.along(axes, "Slice", lambda places: (last, beyond, places, last))


def _pad(call: Call) -> View:
    if any(call.numbers("interior_padding")):
        raise call.unsupported(" between elements")
    low, high = (integers(call.numbers(f"edge_padding_{end}")) for end in ("low", "high"))
    if not (axes := np.flatnonzero((low != 0) | (high != 0)).tolist()):
        return call.views[0]
    pads, value = np.concatenate([low[axes], high[axes]]), np.array(call.constant(1), call.dtype)
    return call.along(axes, "Pad", lambda places: (pads, value, places))


def _concatenate(call: Call) -> View:
    axis, views = call["dimension"].value, list(map(call.full, range(len(call.views))))
    views = [view for view in views if view.shape[axis]]
    order = max(views, key=lambda view: view.shape[axis]).order_with([axis])
    shape = tuple(1 if x is None else call.shape[x] for x in order)
    values = (view.arranged(order) for view in views)
    return View.of(emit("Concat", *values, shape=shape, axis=order.index(axis)), order, call.shape)


def _check_start(call: Call, kind: str) -> None:
    neutral = {"maximum": -np.inf, "minimum": np.inf, "multiply": 1}.get(kind, 0)
    if call.dtype.kind == "f" and call.constant(1) != neutral:
        raise call.unsupported(f" that starts from {call.constant(1)}")


def _logic(type: str) -> Callable[[Call], View]:
    return lambda call: _each(type if call.dtype.kind == "b" else f"Bitwise{type}")(call)


def _reduce(call: Call) -> View:
    if (type := _REDUCTIONS.get(call.reduction())) is None:
        raise call.unsupported(" other than a sum, product, minimum or maximum, such as argmax")
    _check_start(call, call.reduction())
    view, gone = call.full(), call.numbers("dimensions")
    kept = {old: new for new, old in enumerate(x for x in range(len(view.shape)) if x not in gone)}
    value, places = view.value, [place for place, x in enumerate(view.axes) if x in gone]
    if places:
        shape = tuple(1 if place in places else n for place, n in enumerate(value.shape))
        value = emit(type, value, integers(places), shape=shape)
    return View.of(value, [kept.get(x) for x in view.axes], call.shape)  # type: ignore[arg-type]


def _reduce_window(call: Call) -> View:
    kind = call.reduction()
    dilations = call.numbers("base_dilations") + call.numbers("window_dilations")
    if kind not in ("add", "maximum") or max(dilations, default=1) > 1:
        raise call.unsupported(" other than max or average pooling")
    _check_start(call, kind)
    if call.dtype.kind != "f":  # ONNX pools only floats, and a cumsum is a window too
        as_float = {"dtype": np.dtype(np.float32), "to": TensorProto.FLOAT}
        floats = elementwise("Cast", call.views[:1], call.views[0].shape, **as_float)
        whole = elementwise("Round", [_pool(replace(call, views=[floats]), kind)], call.shape)
        return _convert(replace(call, views=[whole]))
    return _pool(call, kind)


def _pool(call: Call, kind: str) -> View:
    ones = [1] * len(window := call.numbers("window_dimensions"))
    view, strides = call.full(), call.numbers("window_strides", ones)
    pads = call.numbers("padding", [[0, 0]] * len(window))
    moved = [x for x, n in enumerate(window) if (n, strides[x], pads[x]) != (1, 1, [0, 0])]
    if not moved:
        return view
    still = [x for x in sorted(view.present) if x not in moved and not is_batch(view.shape[x])]
    batch = next((x for x in view.present if is_batch(view.shape[x])), None)
    sides = sorted(moved + still[:-1])
    order = [batch, still[-1] if still else None, *sides]
    shape = tuple(1 if axis is None else call.shape[axis] for axis in order)
    options = {
        "kernel_shape": [window[x] for x in sides],
        "strides": [strides[x] for x in sides],
        "pads": [pads[x][end] for end in (0, 1) for x in sides],
    }
    if kind == "maximum":
        pooled = emit("MaxPool", view.arranged(order), shape=shape, **options)
    else:
        mean = emit(
            "AveragePool", view.arranged(order), shape=shape, count_include_pad=1, **options
        )
        pooled = emit("Mul", mean, np.array(math.prod(window), mean.dtype))
    return View.of(pooled, order, call.shape)


def _convolution(call: Call) -> View:
    if max(call.numbers("lhs_dilation"), default=1) > 1 or call["batch_group_count"].value > 1:
        raise call.unsupported(" that is transposed")
    d = stablehlo.ConvDimensionNumbers(call["dimension_numbers"])
    maps = [d.input_batch_dimension, d.input_feature_dimension, *d.input_spatial_dimensions]
    kernel = [d.kernel_output_feature_dimension, d.kernel_input_feature_dimension]
    order = [d.output_batch_dimension, d.output_feature_dimension, *d.output_spatial_dimensions]
    ones = [1] * len(d.input_spatial_dimensions)
    pads = np.transpose(call.numbers("padding", [[0, 0]] * len(ones))).ravel()
    inputs = call.full(0).arranged(maps)
    if (cuts := pads.clip(max=0)).any():  # which Conv does not take
        sides = integers(inputs.shape[2:]) + cuts.reshape(2, -1).sum(0)
        axes, shape = integers(range(2, len(maps))), (*inputs.shape[:2], *sides.tolist())
        inputs = emit("Pad", inputs, cuts, np.zeros((), call.dtype), axes, shape=shape)
    result = emit(
        "Conv",
        inputs,
        call.full(1).arranged([*kernel, *d.kernel_spatial_dimensions]),
        shape=tuple(call.shape[axis] for axis in order),
        strides=call.numbers("window_strides", ones),
        dilations=call.numbers("rhs_dilation", ones),
        pads=pads.clip(min=0).tolist(),
        group=call["feature_group_count"].value,
    )
    return View.of(result, order, call.shape)


def _dot_general(call: Call) -> View:
    d = stablehlo.DotDimensionNumbers(call["dot_dimension_numbers"])
    batches = d.lhs_batching_dimensions, d.rhs_batching_dimensions
    summed = d.lhs_contracting_dimensions, d.rhs_contracting_dimensions
    shared = [place for place in range(len(batches[0])) if call.shape[place] > 1]
    sides, start = [], len(batches[0])
    for view, batch, inner in zip(map(call.full, (0, 1)), batches, summed, strict=True):
        free = [x for x in range(len(view.shape)) if x not in (*batch, *inner)]
        in_result = {x: start + free.index(x) for x in view.present if x in free}
        sides.append((view, [[batch[place]] for place in shared], inner, in_result))
        start += len(free)
    # A weight goes second, and so does whichever would have to be transposed anyway.
    (a, a_batch, a_inner, rows), (b, b_batch, b_inner, columns) = sorted(
        sides, key=lambda side: (side[0].is_constant, side[0].present[-1:] != side[2])
    )
    each_row = [[x] for x in rows] if rows and not shared else [list(rows)]
    left = a.grouped(*a_batch, *each_row, a_inner)
    right = b.grouped(*b_batch, b_inner, list(columns))
    product = emit("MatMul", left, right, shape=(*left.shape[:-1], right.shape[-1]))
    order = [*shared, *(rows.values() or [None]), *(columns.values() or [None])]
    shape = (1 if axis is None else call.shape[axis] for axis in order)
    return View.of(reshaped(product, shape), order, call.shape)


def _broadcast(call: Call) -> View:
    return call.views[0].renamed(call.numbers("broadcast_dimensions"), call.shape)


TABLE: dict[str, Callable[[Call], View]] = {
    **{x: _each(x.title()) for x in ("abs", "add", "ceil", "floor", "log", "sign", "sqrt")},
    "tan": _each("Tan"),
    "tanh": _each("Tanh"),
    "subtract": _each("Sub"),
    "multiply": _each("Mul"),
    "divide": _each("Div"),
    "remainder": _each("Mod", fmod=1),
    "maximum": _each("Max"),
    "minimum": _each("Min"),
    "power": _each("Pow"),
    "negate": _each("Neg"),
    "exponential": _each("Exp"),
    "exponential_minus_one": _each("Exp", ("Sub", 1)),
    "log_plus_one": _each(("Add", 1), "Log"),
    "logistic": _each("Sigmoid"),
    "rsqrt": _each("Sqrt", "Reciprocal"),
    "sine": _each("Sin"),
    "cosine": _each("Cos"),
    "mhlo.erf": _each("Erf"),
    "round_nearest_even": _each("Round"),
    "select": _each("Where"),
    "is_finite": lambda call: elementwise(
        "Less",
        [_each("Abs")(call), View.of(np.array(np.inf, np.float32))],
        call.shape,
        dtype=call.dtype,
    ),
    "clamp": _clamp,
    "compare": _compare,
    "convert": _convert,
    "constant": _constant,
    "get_dimension_size": lambda call: View.of(
        np.array(call.views[0].shape[call["dimension"].value], np.int32)
    ),
    "transpose": lambda call: call.views[0].renamed(
        np.argsort(call.numbers("permutation")).tolist(), call.shape
    ),
    **dict.fromkeys(("broadcast_in_dim", "dynamic_broadcast_in_dim"), _broadcast),
    **dict.fromkeys(("iota", "dynamic_iota"), _iota),
    **dict.fromkeys(("reshape", "dynamic_reshape"), _reshape),
    **dict.fromkeys(("slice", "dynamic_slice", "real_dynamic_slice"), _slice),
    **dict.fromkeys(("gather", "dynamic_gather"), indexing.gather),
    **{name: _logic(name.title()) for name in ("and", "or", "xor", "not")},
    "scatter": indexing.scatter,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "reverse": _reverse,
    "pad": _pad,
    "concatenate": _concatenate,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "convolution": _convolution,
    "dot_general": _dot_general,
}
