"""Choosing parameters by shell patterns on their paths, such as "head/*" or "*/bias"."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from imgcls_jax.errors import UserError


def first_matches(params: Any, patterns: Sequence[str]) -> dict[tuple[str, ...], str | None]:
    """The first pattern that each parameter fits. One that gets none is a mistake, unless "*"."""
    matches = {
        path: next((x for x in patterns if fnmatchcase("/".join(path), x)), None)
        for path in flatten_dict(params)
    }
    for pattern in patterns:
        if pattern not in ("*", *matches.values()):
            examples = ", ".join("/".join(path) for path in list(matches)[:: len(matches) // 4 + 1])
            raise UserError(f"No parameter is left for {pattern!r}. Paths look like {examples}.")
    return matches


def split(params: Any, patterns: Sequence[str]) -> tuple[Any, Any]:
    """The parameters that fit no pattern, and those that fit any."""
    flat = flatten_dict(params)
    chosen: dict[tuple[str, ...], Any] = {}
    for pattern in patterns:
        matches = first_matches(params, [pattern])
        chosen |= {path: flat[path] for path, match in matches.items() if match is not None}
    rest = {path: value for path, value in flat.items() if path not in chosen}
    return unflatten_dict(rest), unflatten_dict(chosen)


def merge(some: Any, others: Any) -> Any:
    return unflatten_dict(flatten_dict(some) | flatten_dict(others))
