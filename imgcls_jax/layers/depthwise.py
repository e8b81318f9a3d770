"""Depthwise convolution as shifted multiply-adds. XLA's own is many times slower on a CPU."""

import math
from functools import partial

import jax
import jax.numpy as jnp

from imgcls_jax.layers.mode import materialise
from imgcls_jax.layers.windows import Kernel, Maps, Window, shifts, unshift

PARTS = 8


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(maps: Maps, kernel: Kernel, window: Window) -> Maps:
    taps = kernel.reshape(-1, kernel.shape[-1])
    terms = [shifted * tap for shifted, tap in zip(shifts(maps, window), taps, strict=True)]
    return materialise(sum(terms[1:], terms[0]))


def _forward(maps: Maps, kernel: Kernel, window: Window) -> tuple[Maps, tuple[Maps, Kernel]]:
    return convolve(maps, kernel, window), (maps, kernel)


def _backward(window: Window, saved: tuple[Maps, Kernel], gradient: Maps) -> tuple[Maps, Kernel]:
    maps, kernel = saved
    gradient = materialise(gradient)
    dmaps = unshift([gradient * tap for tap in kernel.reshape(-1, kernel.shape[-1])], window)
    # XLA stores a whole shifted copy before it sums one. Adding parts of the batch to each other
    # first is a single loop, which leaves only one part to store.
    parts = math.gcd(len(maps), PARTS)
    size = len(maps) // parts
    dtaps = []
    for shifted in shifts(maps, window):
        terms = [shifted[i : i + size] * gradient[i : i + size] for i in range(0, len(maps), size)]
        dtaps.append(materialise(sum(terms[1:], terms[0])).sum((0, 1, 2)))
    return dmaps, jnp.stack(dtaps).reshape(kernel.shape)


convolve.defvjp(_forward, _backward)
