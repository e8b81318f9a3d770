"""Convolution as one matrix product, which has a fast gradient and can be taken in bfloat16.

A window is split in two. `im2col` lays the shifts of one part side by side on the channel axis,
the product mixes channels, and `col2im` adds up the shifts of the other part. For a 3x3 window
that copies the maps three times where a matrix of whole patches would copy them nine times. Each of
the two is the transpose of the other, so the gradient is made of the same pieces.
"""

from functools import partial
from typing import Any

import jax
from jaxtyping import Array, Float

from imgcls_jax.layers.products import product, sum_of_outer_products, transposed
from imgcls_jax.layers.slicing import by_slices, count_slices
from imgcls_jax.layers.windows import Kernel, Maps, Window, col2im, im2col

Matrix = Float[Array, "inputs outputs"]


def convolve(maps: Maps, kernel: Kernel, window: Window, dtype: Any) -> Maps:
    """The operands of each product are rounded to `dtype`."""
    rows, columns, inputs, outputs = kernel.shape
    # With few inputs, or with strides, whole patches are the smaller copy.
    if (rows - 1) * inputs <= outputs or window.strides != (1, 1):
        return _convolve(maps, kernel.reshape(-1, outputs), window, Window(), dtype)
    across = Window(columns=columns, column_pads=window.column_pads)
    down = Window(rows=rows, row_pads=window.reverse().row_pads)
    matrix = kernel[::-1].transpose(1, 2, 0, 3).reshape(columns * inputs, rows * outputs)
    return _convolve(maps, matrix, across, down, dtype)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _convolve(maps: Maps, matrix: Matrix, before: Window, after: Window, dtype: Any) -> Maps:
    return _forward(maps, matrix, before, after, dtype)[0]


def _forward(
    maps: Maps, matrix: Matrix, before: Window, after: Window, dtype: Any
) -> tuple[Maps, tuple[Maps, Matrix]]:
    maps, matrix = maps.astype(dtype), matrix.astype(dtype)

    def convolve(maps: Maps) -> Maps:
        return col2im(product(im2col(maps, before), matrix), after)

    return by_slices(convolve, count_slices(maps, sum(matrix.shape)), maps), (maps, matrix)


def _backward(
    before: Window, after: Window, dtype: Any, saved: tuple[Maps, Matrix], gradient: Maps
) -> tuple[Maps, Matrix]:
    maps, matrix = saved
    reverse = transposed(matrix)

    def differentiate(maps: Maps, gradient: Maps) -> tuple[Maps, Float[Array, "1 inputs outputs"]]:
        gradient = im2col(gradient.astype(dtype), after)
        dmatrix = sum_of_outer_products(im2col(maps, before), gradient)
        return col2im(product(gradient, reverse), before), dmatrix[None]

    dmaps, dmatrices = by_slices(
        differentiate, count_slices(maps, sum(matrix.shape)), maps, gradient
    )
    return dmaps, dmatrices.sum(0)


_convolve.defvjp(_forward, _backward)
