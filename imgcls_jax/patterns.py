"""Choosing parameters by shell patterns on their paths, such as "head/*" or "*/bias"."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from flax.traverse_util import flatten_dict

from imgcls_jax.errors import UserError


def first_matches(params: Any, patterns: Sequence[str]) -> dict[tuple[str, ...], str | None]:
    """The first pattern that each parameter fits. A pattern that gets none is a mistake."""
    matches = {
        path: next((x for x in patterns if fnmatchcase("/".join(path), x)), None)
        for path in flatten_dict(params)
    }
    for pattern in patterns:
        if pattern not in matches.values():
            examples = ", ".join("/".join(path) for path in list(matches)[:: len(matches) // 4 + 1])
            raise UserError(f"No parameter is left for {pattern!r}. Paths look like {examples}.")
    return matches
