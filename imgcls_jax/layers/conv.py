"""Chooses the route of a convolution on a CPU, by its shape and the precision."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from imgcls_jax.layers import depthwise, direct, int8, mode, patches, winograd
from imgcls_jax.layers.windows import Kernel, Maps, Window, fit

LARGEST_WINDOW = 49  # each position is unrolled
# From these values of its `suitability` on, Winograd's route has the faster gradients and output.
BEATS_PATCHES, BEATS_DIRECT = 7, 15


def _route(
    maps: Array, kernel: Array, strides: Sequence[int], padding: Any, **options: Any
) -> Array:
    """Stands in for `lax.conv_general_dilated`, as `nn.Conv` calls it."""
    dilations = {*options["lhs_dilation"], *options["rhs_dilation"]}
    usual = maps.ndim == 4 and maps.dtype == jnp.float32 and options["precision"] is None
    usual = usual and dilations == {1} and math.prod(kernel.shape[:2]) <= LARGEST_WINDOW
    if usual and (mode.is_tuned_for_cpu() or mode.is_portable()):
        (_, height, width, inputs), (rows, columns, _, outputs) = maps.shape, kernel.shape
        if isinstance(padding, str):
            padding = lax.padtype_to_pads((height, width), (rows, columns), strides, padding)
        row_pads, column_pads = map(fit, (height, width), (rows, columns), padding, strides)
        window = Window(rows, columns, row_pads, column_pads, tuple(strides))
        has_output = height + sum(row_pads) >= rows and width + sum(column_pads) >= columns
        if has_output and options["feature_group_count"] == 1 and mode.is_tuned_for_cpu():
            return _dense_conv(maps, kernel, window)
        if has_output and options["feature_group_count"] == inputs == outputs:
            return depthwise.convolve(maps, kernel, window)
    return lax.conv_general_dilated(maps, kernel, strides, padding, **options)


class Conv(nn.Conv):
    """`flax.linen.Conv`, with the same arguments, parameters and results. It is faster on a CPU."""

    conv_general_dilated: Callable[..., Array] | None = _route


def _dense_conv(maps: Maps, kernel: Kernel, window: Window) -> Maps:
    rows, columns, inputs, _ = kernel.shape
    if mode.has_int8_convolutions() and int8.pays(math.prod(maps.shape[:3]), kernel, window):
        return int8.convolve(maps, kernel, window)
    route = partial(patches.convolve, window=window, dtype=mode.product_dtype())
    # The other routes are for float32, and gain nothing where the patches are a small copy.
    if mode.product_dtype() != jnp.float32 or rows * columns == 1 or inputs == 1:
        return route(maps, kernel)
    suitability = winograd.suitability(maps, kernel, window)
    if suitability < BEATS_PATCHES:
        return direct.convolve(maps, kernel, window, route, False)
    route = partial(winograd.convolve, window=window)
    if suitability < BEATS_DIRECT:
        return direct.convolve(maps, kernel, window, route, True)
    return route(maps, kernel)
