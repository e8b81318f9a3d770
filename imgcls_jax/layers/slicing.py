"""A large batch is convolved a slice at a time, so that its copies stay near the cache's size."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from imgcls_jax.layers.windows import Maps

ELEMENTS_PER_SLICE = 2**22
FEWEST_SLICES = 4  # fewer do not repay the cutting


def count_slices(maps: Maps, elements_per_pixel: int) -> int:
    """Into how many equal slices to cut a batch."""
    batch, elements = len(maps), math.prod(maps.shape[:3]) * elements_per_pixel
    if elements <= FEWEST_SLICES * ELEMENTS_PER_SLICE:
        return 1
    divisors = (count for count in range(1, batch) if batch % count == 0)
    return next((count for count in divisors if elements <= count * ELEMENTS_PER_SLICE), batch)


def by_slices(function: Callable[..., Any], slices: int, *batches: Maps) -> Any:
    """`function(*batches)`, whose results are joined along their first axis."""
    if slices == 1:
        return function(*batches)
    stacks = [batch.reshape(slices, -1, *batch.shape[1:]) for batch in batches]
    results = lax.map(lambda parts: function(*parts), stacks)
    return jax.tree.map(lambda stack: lax.collapse(stack, 0, 2), results)
