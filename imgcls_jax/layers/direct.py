"""XLA's own convolution. It copies no patches, which makes it the fastest for narrow layers.

Its gradient for the kernel is several times slower, so that one comes from another route.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from imgcls_jax.layers.mode import materialise
from imgcls_jax.layers.products import in_row_order
from imgcls_jax.layers.windows import Kernel, Maps, Window

AXES = ("NHWC", "HWIO", "NHWC")  # the one order for which XLA has fast kernels

Route = Callable[[Maps, Kernel], Maps]


def apply(maps: Maps, kernel: Kernel, window: Window, dtype: Any = jnp.float32) -> Maps:
    """The convolution alone, summed in `dtype`."""
    maps, kernel = in_row_order(materialise(maps)), in_row_order(kernel)
    pads = window.row_pads, window.column_pads
    return jax.lax.conv_general_dilated(
        maps, kernel, window.strides, pads, dimension_numbers=AXES, preferred_element_type=dtype
    )


def flipped(kernel: Kernel) -> Kernel:
    """With `window.reverse()`, this kernel takes the output's gradient to the input's."""
    return kernel[::-1, ::-1].swapaxes(2, 3)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def convolve(maps: Maps, kernel: Kernel, window: Window, other: Route, both: bool) -> Maps:
    """`other` is the same convolution. It gives the kernel's gradient, or `both` gradients."""
    return apply(maps, kernel, window)


def _forward(
    maps: Maps, kernel: Kernel, window: Window, other: Route, both: bool
) -> tuple[Maps, tuple]:
    maps = materialise(maps)
    return apply(maps, kernel, window), (maps, kernel)


def _backward(
    window: Window, other: Route, both: bool, saved: tuple, gradient: Maps
) -> tuple[Maps, Kernel]:
    # Without the barrier, XLA copies every layer's patches early, and holds them all at once.
    (maps, kernel), gradient = jax.lax.optimization_barrier((saved, gradient))
    if both or window.strides != (1, 1):  # a window with strides has no reverse
        return jax.vjp(other, maps, kernel)[1](gradient)
    (dkernel,) = jax.vjp(partial(other, maps), kernel)[1](gradient)
    return apply(gradient, flipped(kernel), window.reverse()), dkernel


convolve.defvjp(_forward, _backward)
