"""The layers that JAX has spelled out in small operations, put back together.

ONNX Runtime has a fast kernel for each, but knows only the spellings of other frameworks.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from imgcls_jax.exporting.to_onnx.ops import (
    Op,
    Value,
    emit,
    in_order,
    integers,
    is_batch,
    transposed,
)

# An activation is known by its values, since each version of JAX spells it differently.
_PROBE = np.float32(
    [*np.arange(-800, 801) / 100, *np.outer([-1, 1], np.geomspace(8, 1e6, 50)).ravel()]
)
_ACTIVATIONS: list[tuple[Callable, str, list[float], dict[str, Any]]] = [
    (jax.nn.relu, "Relu", [], {}),
    (jax.nn.relu6, "Clip", [0, 6], {}),
    (jax.nn.sigmoid, "Sigmoid", [], {}),
    (jax.nn.hard_sigmoid, "HardSigmoid", [], {"alpha": 1 / 6}),
    (jax.nn.hard_swish, "HardSwish", [], {}),
    (jax.nn.leaky_relu, "LeakyRelu", [], {}),
    (jax.nn.elu, "Elu", [], {}),
    (jax.nn.gelu, "Gelu", [], {"approximate": "tanh"}),
    (partial(jax.nn.gelu, approximate=False), "Gelu", [], {}),
]
_ELEMENTWISE = (
    *("Abs", "Add", "And", "Cast", "Div", "Equal", "Erf", "Exp", "Greater", "GreaterOrEqual"),
    *("Less", "LessOrEqual", "Log", "Max", "Min", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal"),
    *("Round", "Sigmoid", "Sqrt", "Sub", "Tanh", "Where"),
)

_EXP = ("Exp", ("Sub", "x", ("Max", "lowest", ("ReduceMax", "x", "axes"))))
_SOFTMAX = ("Div", _EXP, ("ReduceSum", _EXP, "axes"))
_MEAN = ("Div", ("ReduceSum", "x", "axes"), "count")
_SQUARES = ("Div", ("ReduceSum", ("Mul", "x", "x"), "axes"), "count")
_CENTRED = ("Sub", "x", _MEAN)
_VARIANCES = (  # with and without linen's use_fast_variance
    ("Relu", ("Sub", _SQUARES, ("Mul", _MEAN, _MEAN))),
    ("Div", ("ReduceSum", ("Mul", _CENTRED, _CENTRED), "axes"), "count"),
)
_FACTORS = [("Mul", ("Reciprocal", ("Sqrt", ("Add", x, "epsilon"))), "scale") for x in _VARIANCES]
_LAYER_NORMS = [("Add", ("Mul", _CENTRED, factor), "bias") for factor in _FACTORS]


def fuse(logits: Op) -> None:
    """From the output back, so that the largest pattern is found first."""
    for op, activation in _activations(logits).items():
        vars(op).update(vars(activation))
    waiting, seen = [logits], set()
    while waiting:
        if (op := waiting.pop()) not in seen:
            seen.add(op)
            rules = _softmax, _layer_norm, _mean, _depthwise, _affine
            if better := next(filter(None, (rule(op) for rule in rules)), None):
                vars(op).update(vars(better))
            waiting += [x for x in op.inputs if isinstance(x, Op)]


def _activations(logits: Op) -> dict[Op, Op]:
    curves: dict[Op, tuple[Op, np.ndarray]] = {}  # of each function of one other value alone
    found = {}
    for op in in_order(logits):
        given = {x: curves.get(x, (x, _PROBE)) for x in op.inputs if isinstance(x, Op)}
        sources = {source for source, _ in given.values()}
        is_alone = len(sources) == 1 and all(isinstance(x, Op) or not x.shape for x in op.inputs)
        if op.type in _ELEMENTWISE and is_alone and (source := sources.pop()).dtype == np.float32:
            inputs = (given[x][1] if isinstance(x, Op) else x for x in op.inputs)
            curves[op] = source, (curve := emit(op.type, *inputs, **op.attributes))
            for function, type, limits, attributes in _ACTIVATIONS:
                if op.dtype == np.float32 and _is_like(curve, _curve(function)):
                    bounds = (np.array(x, np.float32) for x in limits)
                    found[op] = emit(type, source, *bounds, **attributes)
    return found


def _is_like(curve: np.ndarray, wanted: np.ndarray) -> bool:
    """An epsilon that is added after a ReLU is small, but must stay."""
    return np.allclose(curve, wanted, 2e-6, 2e-6) and np.allclose(
        curve[_PROBE == 0], wanted[_PROBE == 0], 1e-6, 0
    )


@cache
def _curve(function: Callable) -> np.ndarray:
    return np.asarray(jax.jit(function)(_PROBE))


def _match(pattern: Any, value: Value, bound: dict[str, Any]) -> dict[str, Any] | None:
    """A name stands for one value throughout. Only x may be other than a constant."""
    if isinstance(pattern, str):
        known = bound.get(pattern, value)
        if isinstance(value, Op):
            return bound | {pattern: value} if pattern == "x" and known is value else None
        return bound | {pattern: value} if pattern != "x" and np.array_equal(known, value) else None
    type, *parts = pattern
    if not isinstance(value, Op) or value.type != type or len(parts) != len(value.inputs):
        return None
    for inputs in (value.inputs, value.inputs[::-1])[: 1 + (type in ("Add", "Mul", "Max"))]:
        more: Any = bound
        for part, given in zip(parts, inputs, strict=True):
            more = None if more is None else _match(part, given, more)
        if more is not None:
            return more
    return None


def _on_last_axis(x: Op, axis: int, type: str, *inputs: Value, **attributes: Any) -> Any:
    order = [*(other for other in range(len(x.shape)) if other != axis), axis]
    moved = transposed(x, order)
    return transposed(emit(type, moved, *inputs, **attributes), np.argsort(order).tolist())


def _softmax(op: Op) -> Op | None:
    found = _match(_SOFTMAX, op, {})
    if not found or len(found["axes"]) > 1:
        return None
    return emit("Softmax", found["x"], axis=int(found["axes"][0]))


def _layer_norm(op: Op) -> Op | None:
    found = next(filter(None, (_match(pattern, op, {}) for pattern in _LAYER_NORMS)), None)
    if not found or len(found["axes"]) > 1:
        return None
    x, axis, scale, bias = found["x"], int(found["axes"][0]), found["scale"], found["bias"]
    along = (x.shape[axis], *[1] * (len(x.shape) - axis - 1))
    if not scale.shape == bias.shape == along or np.any(found["count"] != along[0]):
        return None
    if found["epsilon"].shape:
        return None
    epsilon = float(found["epsilon"])
    return _on_last_axis(
        x, axis, "LayerNormalization", scale.ravel(), bias.ravel(), epsilon=epsilon
    )


def _mean(op: Op) -> Op | None:
    if not (found := _match(_MEAN, op, {})):
        return None
    x, axes = found["x"], found["axes"]
    if found["count"].tolist() != math.prod(x.shape[axis] for axis in axes):
        return None
    if len(x.shape) == 4 and axes.tolist() == [2, 3]:
        return emit("GlobalAveragePool", x, shape=op.shape)
    return emit("ReduceMean", x, axes, shape=op.shape)


def _depthwise(op: Op) -> Op | None:
    """A sum of shifted slices, each times a weight for each channel, as `layers.Conv` writes it."""
    terms, rest = [], op
    while isinstance(rest, Op) and rest.type == "Add":
        rest, term = rest.inputs
        terms.append(term)
        if not _match(("Mul", "x", "tap"), term, {}):
            return None
    pattern = ("Mul", ("Slice", "x", "starts", "ends", "axes", "steps"), "tap")
    if not terms or len(op.shape) != 4 or not (first := _match(pattern, rest, {})):
        return None
    shared = {name: first[name] for name in ("x", "axes", "steps")}
    taps: list[Any] = [first, *(_match(pattern, term, shared) for term in terms)]
    maps, axes, steps = first["x"], first["axes"].tolist(), first["steps"]
    channel = 4 - first["tap"].ndim
    along = (op.shape[channel % 4], *[1] * (3 - channel))
    if not all(tap and tap["tap"].shape == along for tap in taps) or steps.min() < 1:
        return None
    if not is_batch(op.shape[0]) or sorted([0, channel, *axes]) != [0, 1, 2, 3]:
        return None
    size = np.max([tap["starts"] for tap in taps], axis=0) + 1
    sides = (integers(maps.shape)[axes] - size) // steps + 1
    if sides.tolist() != [op.shape[axis] for axis in axes]:
        return None
    kernel = np.zeros((along[0], 1, *size), np.float32)
    for tap in taps:
        row, column = tap["starts"]
        kernel[:, 0, row, column] += tap["tap"].ravel()
    maps, pads = _unpadded(maps, axes)
    order = [0, channel, *axes]
    shape = tuple(op.shape[axis] for axis in order)
    options = {"strides": steps.tolist(), "pads": pads, "group": along[0]}
    convolved = emit("Conv", transposed(maps, order), kernel, shape=shape, **options)
    return transposed(convolved, np.argsort(order).tolist())  # type: ignore[return-value]


def _unpadded(maps: Op, axes: list[int]) -> tuple[Op, list[int]]:
    found = _match(("Pad", "x", "pads", "value", "axes"), maps, {})
    if found and found["axes"].tolist() == axes and not found["value"] and found["pads"].min() >= 0:
        return found["x"], found["pads"].tolist()
    return maps, [0] * 4


def _affine(op: Op) -> Op | None:
    """Several steps with constants, such as a bias and a BatchNorm, as at most two."""
    x, steps = op, 0
    scale, shift = np.ones((), np.float32), np.zeros((), np.float32)
    while x.type in ("Add", "Sub", "Mul", "Div") and x.dtype == np.float32:
        if not (found := _match((x.type, "x", "c"), x, {})) or found["x"].shape != op.shape:
            break
        if x.type in ("Add", "Sub"):
            shift = shift + scale * (found["c"] if x.type == "Add" else -found["c"])
        else:
            scale = scale * (found["c"] if x.type == "Mul" else 1 / found["c"])
        x, steps = found["x"], steps + 1
    if steps < 2 or not (np.isfinite(scale).all() and np.isfinite(shift).all()):
        return None
    scale, shift, channels = np.asarray(scale), np.asarray(shift), op.shape[1:2]
    if len(op.shape) == 4 and np.broadcast_shapes(scale.shape, shift.shape) == (*channels, 1, 1):
        zeros = np.zeros(channels, np.float32)
        numbers = scale.ravel() + zeros, shift.ravel() + zeros, zeros, zeros + 1
        return emit("BatchNormalization", x, *numbers, shape=op.shape, epsilon=0.0)
    product = x if (scale == 1).all() else emit("Mul", x, scale)
    return emit("Add", product, shift) if shift.any() else emit("Identity", product)
