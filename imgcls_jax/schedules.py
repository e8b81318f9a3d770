"""Learning-rate schedules: `(peak_rate, total_steps)` to an optax schedule.

`warmup` is the fraction of the steps over which the rate climbs from 0. Set it with `partial`.
"""

from collections.abc import Callable
from functools import partial

import optax

from imgcls_jax.errors import UserError


def constant(peak_rate: float, total_steps: int) -> optax.Schedule:
    return optax.constant_schedule(peak_rate)


def linear(peak_rate: float, total_steps: int, *, warmup: float = 0) -> optax.Schedule:
    """Down to 0 in a straight line."""
    descent = partial(optax.linear_schedule, peak_rate, 0)
    return _warmed_up(descent, peak_rate, total_steps, warmup)


def cosine(peak_rate: float, total_steps: int, *, warmup: float = 0) -> optax.Schedule:
    """Down to 0 along half a cosine wave."""
    descent = partial(optax.cosine_decay_schedule, peak_rate)
    return _warmed_up(descent, peak_rate, total_steps, warmup)


def _warmed_up(
    descent: Callable[[int], optax.Schedule], peak_rate: float, total_steps: int, warmup: float
) -> optax.Schedule:
    if not 0 <= warmup < 1:
        raise UserError(f"warmup must be a fraction of the steps, such as 0.1, not {warmup}.")
    steps = int(warmup * total_steps)
    # The first step is already above 0, so that it is not wasted.
    climb = optax.linear_schedule(peak_rate / (steps + 1), peak_rate, steps)
    return optax.join_schedules([climb, descent(total_steps - steps)], [steps])
