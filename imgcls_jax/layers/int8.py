"""Convolution with int8 operands in all three products: the output and both gradients.

The maps and their gradient are each rounded once, with a scale for each channel. A product sums
over channels, so those scales are folded into the kernel before it is rounded in its turn.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

from imgcls_jax.layers import direct
from imgcls_jax.layers.mode import materialise
from imgcls_jax.layers.slicing import by_slices, count_slices
from imgcls_jax.layers.windows import Kernel, Maps, Window, im2col, pad
from imgcls_jax.runtime.gradients import refuse_gradient

LARGEST = 127
MOST_TERMS = (2**31 - 1) // LARGEST**2  # more could overflow a sum in int32
NO_SECOND_GRADIENT = "int8 has no gradient of a gradient. Train with --precision auto."

Levels = Int8[Array, "batch height width channels"]
Scales = Float[Array, " channels"]


def pays(pixels: int, kernel: Kernel, window: Window) -> bool:
    """For a batch of so many pixels. Rounding grows with the channels, the saving as a square."""
    rows, columns, inputs, outputs = kernel.shape
    # Up to 16 channels, XLA has only a kernel that is ten times slower.
    fits = min(inputs, outputs) > 16 and rows * columns * max(inputs, outputs) <= MOST_TERMS
    is_large = inputs * outputs >= 24 * (inputs + outputs) or pixels >= 2**15
    return fits and is_large and pixels > 0 and rows * columns > 1 and window.strides == (1, 1)


def quantise(values: Array, *, dither: bool = False) -> tuple[Levels, Scales]:
    """Whole numbers from -127 to 127, and what one of them is worth in each channel.

    Most of a gradient is less than half a level, and would round to 0. `dither` rounds up or down
    by chance, so that the mean stays right. A value's last bits and its place decide, so no key is
    needed. The place counts because a value that has been through bfloat16 ends in zeros.
    """
    values = materialise(refuse_gradient(values, NO_SECOND_GRADIENT))
    largest = jnp.abs(values).reshape(-1, values.shape[-1]).max(0)
    scales = jnp.maximum(largest / LARGEST, jnp.finfo(jnp.float32).tiny)
    place = jnp.arange(values[..., 0].size, dtype=jnp.int32).reshape(*values.shape[:-1], 1)
    offsets = ((values.view(jnp.int32) + 157 * place) & 255) / 256 + 1 / 512 if dither else 0.5
    levels = jnp.floor(values * materialise(1 / scales) + offsets)
    return materialise(levels.astype(jnp.int8)), scales


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(maps: Maps, kernel: Kernel, window: Window) -> Maps:
    return _forward(maps, kernel, window)[0]


def _forward(maps: Maps, kernel: Kernel, window: Window) -> tuple[Maps, tuple]:
    levels, scales = quantise(maps)
    return _apply(levels, scales, kernel, window), (levels, scales, kernel)


def _backward(window: Window, saved: tuple, gradient: Maps) -> tuple[Maps, Kernel]:
    levels, scales, kernel = saved
    dlevels, dscales = quantise(gradient, dither=True)
    dmaps = _apply(dlevels, dscales, direct.flipped(kernel), window.reverse())
    slices = count_slices(levels, elements_per_pixel=kernel[..., 0].size // 4)  # of one byte each
    sums = by_slices(partial(_kernel_gradient, window), slices, levels, dlevels).sum(0)
    return dmaps, sums.reshape(kernel.shape) * scales[:, None] * dscales


def _apply(levels: Levels, scales: Scales, kernel: Kernel, window: Window) -> Maps:
    kernel_levels, kernel_scales = quantise(kernel * scales[:, None])
    # XLA's fast kernel refuses an input that is smaller than the output or the window.
    padded = pad(levels, window.row_pads, window.column_pads)
    sums = direct.apply(padded, kernel_levels, Window(window.rows, window.columns), jnp.int32)
    return sums * kernel_scales


def _kernel_gradient(window: Window, levels: Levels, dlevels: Levels) -> Float[Array, "parts k m"]:
    a, b = (x.reshape(-1, x.shape[-1]) for x in (im2col(levels, window), dlevels))
    parts = (slice(start, start + MOST_TERMS) for start in range(0, len(a), MOST_TERMS))
    sums = [jnp.einsum("nk,nm->km", a[x], b[x], preferred_element_type=jnp.int32) for x in parts]
    return jnp.stack(sums).astype(jnp.float32)


convolve.defvjp(_forward, _backward)
