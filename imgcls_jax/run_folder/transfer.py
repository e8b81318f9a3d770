"""Transfer learning: starting an experiment from another run's weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from imgcls_jax.errors import UserError
from imgcls_jax.models import patterns
from imgcls_jax.run_folder.run import open_run


def start_from(
    variables: dict[str, Any], images: object = None, *, run: str | Path, new: Sequence[str] = ()
) -> dict[str, Any]:
    """An `initialise` function that takes another run's weights.

    Args:
        variables, images: As the experiment gives them. The images are not used.
        run: The other run's folder.
        new: Patterns for the parameters that keep their random values, such as a new head.

    Returns:
        The variables to start from.

    Example:
        initialise=partial(start_from, run="runs/base", new=("head/*",))
    """
    if isinstance(new, str):
        raise UserError(f"Give new as a tuple of patterns: ({new!r},).")
    stored, flat = flatten_dict(open_run(run).variables), flatten_dict(variables)
    # A pattern has no collection in it, so a new BatchNorm gets new statistics too.
    merged = unflatten_dict({path[1:]: leaf for path, leaf in flat.items()})
    fresh = flatten_dict(patterns.split(merged, new)[1])
    for path, leaf in flat.items():
        if path[1:] not in fresh:
            if path not in stored or stored[path].shape != leaf.shape:
                raise UserError(
                    f"{run} has no {'/'.join(path[1:])} of shape {leaf.shape}. To train that part "
                    f'anew, add "{path[1]}{"/*" * (len(path) > 2)}" to new.'
                )
            flat[path] = stored[path]
    return unflatten_dict(flat)
