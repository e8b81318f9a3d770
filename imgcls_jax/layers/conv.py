"""Convolution on a CPU as one matrix product, which XLA runs faster than its own convolution.

A window is split in two. `im2col` lays the shifts of one part side by side on the channel axis,
the product mixes channels, and `col2im` adds up the shifts of the other part. For a 3x3 window
that copies the maps three times where a matrix of whole patches would copy them nine times. Each of
the two is the transpose of the other, so the gradient is made of the same pieces.

Wide 3x3 convolutions in float32 go to `winograd` instead, and depthwise ones to `depthwise`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from imgcls_jax.layers import depthwise, winograd
from imgcls_jax.layers.mode import is_portable, is_tuned_for_cpu, product_dtype
from imgcls_jax.layers.products import product, sum_of_outer_products, transposed
from imgcls_jax.layers.windows import Kernel, Maps, Window, col2im, fit, im2col, pad

LARGEST_WINDOW = 49  # each position is unrolled
ELEMENTS_PER_SLICE = 2**22

Matrix = Float[Array, "inputs outputs"]


def _route(
    maps: Array, kernel: Array, strides: Sequence[int], padding: Any, **options: Any
) -> Array:
    """Stands in for `lax.conv_general_dilated`, as `nn.Conv` calls it."""
    dilations = {*options["lhs_dilation"], *options["rhs_dilation"]}
    usual = maps.ndim == 4 and maps.dtype == jnp.float32 and options["precision"] is None
    usual = usual and dilations == {1} and math.prod(kernel.shape[:2]) <= LARGEST_WINDOW
    if usual and (is_tuned_for_cpu() or is_portable()):
        (_, height, width, inputs), (rows, columns, _, outputs) = maps.shape, kernel.shape
        if isinstance(padding, str):
            padding = lax.padtype_to_pads((height, width), (rows, columns), strides, padding)
        row_pads, column_pads = map(fit, (height, width), (rows, columns), padding, strides)
        window = Window(rows, columns, row_pads, column_pads, tuple(strides))
        has_output = height + sum(row_pads) >= rows and width + sum(column_pads) >= columns
        if has_output and options["feature_group_count"] == 1 and is_tuned_for_cpu():
            return _dense_conv(maps, kernel, window)
        if has_output and options["feature_group_count"] == inputs == outputs:
            return depthwise.convolve(maps, kernel, window)
    return lax.conv_general_dilated(maps, kernel, strides, padding, **options)


class Conv(nn.Conv):
    """`flax.linen.Conv`, with the same arguments, parameters and results. It is faster on a CPU."""

    conv_general_dilated: Callable[..., Array] | None = _route


def _dense_conv(maps: Maps, kernel: Kernel, window: Window) -> Maps:
    rows, columns, inputs, outputs = kernel.shape
    if (rows, columns, *window.strides) == (3, 3, 1, 1) and product_dtype() == jnp.float32:
        size = maps.shape[1] + sum(window.row_pads) - 2, maps.shape[2] + sum(window.column_pads) - 2
        slices = _slices(maps, elements_per_pixel=3 * (inputs + outputs))
        if winograd.pays(len(maps) // slices, *size, inputs, outputs):
            return _winograd_conv(maps, kernel, window, slices)
    # With few inputs, or with strides, whole patches are the smaller copy.
    if (rows - 1) * inputs <= outputs or window.strides != (1, 1):
        return _convolve(maps, kernel.reshape(-1, outputs), window, Window(), product_dtype())
    top, bottom = window.row_pads
    across = Window(columns=columns, column_pads=window.column_pads)
    down = Window(rows=rows, row_pads=(rows - 1 - top, rows - 1 - bottom))
    matrix = kernel[::-1].transpose(1, 2, 0, 3).reshape(columns * inputs, rows * outputs)
    return _convolve(maps, matrix, across, down, product_dtype())


def _winograd_conv(maps: Maps, kernel: Kernel, window: Window, slices: int) -> Maps:
    def convolve(maps: Maps) -> Maps:
        return winograd.convolve(pad(maps, window.row_pads, window.column_pads), kernel)

    # A slice's tiles are made again for the gradient, which is as quick as storing them.
    return _by_slices(jax.checkpoint(convolve) if slices > 1 else convolve, slices, maps)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _convolve(maps: Maps, matrix: Matrix, before: Window, after: Window, dtype: Any) -> Maps:
    return _forward(maps, matrix, before, after, dtype)[0]


def _forward(
    maps: Maps, matrix: Matrix, before: Window, after: Window, dtype: Any
) -> tuple[Maps, tuple[Maps, Matrix]]:
    maps, matrix = maps.astype(dtype), matrix.astype(dtype)

    def convolve(maps: Maps) -> Maps:
        return col2im(product(im2col(maps, before), matrix), after)

    return _by_slices(convolve, _slices(maps, sum(matrix.shape)), maps), (maps, matrix)


def _backward(
    before: Window, after: Window, dtype: Any, saved: tuple[Maps, Matrix], gradient: Maps
) -> tuple[Maps, Matrix]:
    maps, matrix = saved
    reverse = transposed(matrix)

    def differentiate(maps: Maps, gradient: Maps) -> tuple[Maps, Float[Array, "1 inputs outputs"]]:
        gradient = im2col(gradient.astype(dtype), after)
        dmatrix = sum_of_outer_products(im2col(maps, before), gradient)
        return col2im(product(gradient, reverse), before), dmatrix[None]

    dmaps, dmatrices = _by_slices(differentiate, _slices(maps, sum(matrix.shape)), maps, gradient)
    return dmaps, dmatrices.sum(0)


def _slices(maps: Maps, elements_per_pixel: int) -> int:
    """Into how many equal slices to cut a batch, so that its copies stay near the cache's size."""
    batch, elements = len(maps), math.prod(maps.shape[:3]) * elements_per_pixel
    if elements <= 4 * ELEMENTS_PER_SLICE:  # too few slices to repay the cutting
        return 1
    divisors = (count for count in range(1, batch) if batch % count == 0)
    return next((count for count in divisors if elements <= count * ELEMENTS_PER_SLICE), batch)


def _by_slices(function: Callable[..., Any], slices: int, *batches: Maps) -> Any:
    if slices == 1:
        return function(*batches)
    stacks = [batch.reshape(slices, -1, *batch.shape[1:]) for batch in batches]
    results = lax.map(lambda parts: function(*parts), stacks)
    return jax.tree.map(lambda stack: lax.collapse(stack, 0, 2), results)


_convolve.defvjp(_forward, _backward)
