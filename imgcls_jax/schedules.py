"""Learning-rate schedules: `(peak_rate, total_steps)` to an optax schedule.

Set their options with `partial`, as in `schedule=partial(schedules.cosine, warmup=0.1)`.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import optax

from imgcls_jax.errors import UserError


def constant(peak_rate: float, total_steps: int) -> optax.Schedule:
    """The same learning rate at every step. This is the default.

    Args:
        peak_rate: The experiment's `learning_rate`.
        total_steps: The number of steps in the whole run.

    Returns:
        A function from the step to the learning rate.
    """
    return optax.constant_schedule(peak_rate)


def linear(peak_rate: float, total_steps: int, *, warmup: float = 0) -> optax.Schedule:
    """Linear decay to 0.

    Args:
        peak_rate, total_steps: As for `constant`.
        warmup: The fraction of the steps over which the rate first climbs to its peak.

    Returns:
        A function from the step to the learning rate.
    """
    descent = partial(optax.linear_schedule, peak_rate, 0)
    return _warmed_up(descent, peak_rate, total_steps, warmup)


def cosine(peak_rate: float, total_steps: int, *, warmup: float = 0) -> optax.Schedule:
    """Cosine decay to 0 (Loshchilov and Hutter, 2017, arXiv:1608.03983).

    Args:
        peak_rate, total_steps: As for `constant`.
        warmup: The fraction of the steps over which the rate first climbs to its peak.

    Returns:
        A function from the step to the learning rate.
    """
    descent = partial(optax.cosine_decay_schedule, peak_rate)
    return _warmed_up(descent, peak_rate, total_steps, warmup)


def step_decay(
    peak_rate: float,
    total_steps: int,
    *,
    milestones: Sequence[float] = (0.5, 0.75),
    factor: float = 0.1,
    warmup: float = 0,
) -> optax.Schedule:
    """Step decay, by default as for the CIFAR ResNets (He et al., 2016, arXiv:1512.03385).

    Args:
        peak_rate, total_steps, warmup: As for `linear`.
        milestones: The fractions of the steps after the warm-up at which the rate drops.
        factor: Multiplies the rate at each milestone.

    Returns:
        A function from the step to the learning rate.
    """
    if not all(0 < milestone < 1 for milestone in milestones):
        raise UserError(f"milestones must be fractions of the steps, not {milestones}.")

    def descent(steps: int) -> optax.Schedule:
        drops = Counter(math.ceil(milestone * steps) for milestone in milestones)
        scales = {step: factor**count for step, count in drops.items()}
        return optax.piecewise_constant_schedule(peak_rate, scales)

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
