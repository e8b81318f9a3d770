"""Learning-rate schedules: `(peak_rate, total_steps)` to an optax schedule.

`warmup` is the fraction of the steps over which the rate climbs from 0. Set it with `partial`.
"""

import optax


def constant(peak_rate: float, total_steps: int) -> optax.Schedule:
    return optax.constant_schedule(peak_rate)


def linear(peak_rate: float, total_steps: int, *, warmup: float = 0) -> optax.Schedule:
    """Down to 0 in a straight line."""
    climb = int(warmup * total_steps)
    return _after_climb(peak_rate, climb, optax.linear_schedule(peak_rate, 0, total_steps - climb))


def cosine(peak_rate: float, total_steps: int, *, warmup: float = 0) -> optax.Schedule:
    """Down to 0 along half a cosine wave."""
    climb = int(warmup * total_steps)
    descent = optax.cosine_decay_schedule(peak_rate, total_steps - climb)
    return _after_climb(peak_rate, climb, descent)


def _after_climb(peak_rate: float, steps: int, descent: optax.Schedule) -> optax.Schedule:
    # The first step is already above 0, so that it is not wasted.
    climb = optax.linear_schedule(peak_rate / (steps + 1), peak_rate, steps)
    return optax.join_schedules([climb, descent], [steps])
