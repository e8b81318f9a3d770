"""Taking a run's model elsewhere: into files that need only JAX, or into another experiment."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

from imgcls_jax import files, patterns
from imgcls_jax.errors import UserError
from imgcls_jax.store.graph import export_portably
from imgcls_jax.store.run import Run, decoding_of, open_run


def export(run: Run, out: str | Path) -> dict[str, Any]:
    """Write the folder `out`, whole or not at all. Returns what model.json says."""
    out = Path(out).expanduser()
    files.check_new(out)  # before the work
    flat = flatten_dict(run.variables)
    paths = {"/".join(path): path for path in flat}
    weights = {name: np.array(flat[path], order="C") for name, path in paths.items()}

    def classify(weights: dict[str, Array], images: Array) -> Array:
        shape = images.shape[0], *run.image_shape
        resized = jax.image.resize(images.astype(jnp.float32), shape, "bilinear")
        variables = unflatten_dict({path: weights[name] for name, path in paths.items()})
        return run.forward(variables, jnp.round(resized).astype(jnp.uint8))

    sides = jax.export.symbolic_shape("n, height, width")
    images = jax.ShapeDtypeStruct((*sides, run.image_shape[2]), jnp.uint8)
    exported = export_portably(classify, weights, images)
    about = {
        "class_names": list(run.class_names),
        "image_shape": list(run.image_shape),
        "bits": decoding_of(run.config)[0],
        "platforms": list(exported.platforms),
        "arguments": [[*sorted(weights), "images"][i] for i in exported.module_kept_var_idx],
    }
    with files.filled(out) as draft:
        (draft / "model.jaxexport").write_bytes(exported.serialize())
        (draft / "model.stablehlo").write_bytes(exported.mlir_module_serialized)
        (draft / "weights.safetensors").write_bytes(safetensors.numpy.save(weights))
        files.write_json(draft / "model.json", about)
    return about


def start_from(
    variables: dict[str, Any], images: object = None, *, run: str | Path, new: Sequence[str] = ()
) -> dict[str, Any]:
    """An `initialise` function that takes another run's weights, but for the patterns in `new`."""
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
