"""A run's model as StableHLO and safetensors, which need only JAX, and perhaps as ONNX."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

from imgcls_jax.errors import UserError
from imgcls_jax.inference.fitting import fitted
from imgcls_jax.inference.graph import export_portably
from imgcls_jax.run_folder.reading import decoding_of
from imgcls_jax.run_folder.run import Run
from imgcls_jax.runtime import files, outputs


def export(
    run: Run,
    out: str | Path,
    *,
    onnx: bool = False,
    int8: bool = False,
    data: str | Path | None = None,
) -> dict[str, Any]:
    """Write a run's model for a program that has only JAX, or only an ONNX runtime.

    Args:
        run: From `run` or `open_run`.
        out: A new folder. It is written whole or not at all.
        onnx: Also write model.onnx, and check it beside the run on its test images.
        int8: Quantise model.onnx, with some of the run's training images. It implies `onnx`.
        data: Where the run's data is now, if it has moved.

    Returns:
        The contents of its model.json: class names, image shape, the graph's arguments, and under
        "onnx" the figures of the check.

    Raises:
        UserError: If an operation cannot be converted, or the float ONNX model disagrees.
    """
    if data and not (onnx or int8):
        raise UserError("--data serves only to check and quantise model.onnx. Add --onnx.")
    if (onnx or int8) and not (find_spec("onnx") and find_spec("onnxruntime")):
        raise UserError('ONNX needs two more libraries. Run pip install -e ".[onnx]".')
    out = Path(out).expanduser()
    outputs.check_new(out)  # before the work
    needed = flatten_dict(run.inference_variables, sep="/")
    weights = {name: np.array(array, order="C") for name, array in needed.items()}

    def classify(weights: dict[str, Array], images: Array) -> Array:
        resized = fitted(images.astype(jnp.float32), run.image_shape, run.fit)
        variables = {  # the graph ignores those that only training uses
            path: weights.get("/".join(path), jnp.zeros(array.shape, array.dtype))
            for path, array in flatten_dict(run.variables).items()
        }
        return run.forward(unflatten_dict(variables), resized)

    sides = jax.export.symbolic_shape("n, height, width")
    images = jax.ShapeDtypeStruct((*sides, run.image_shape[2]), jnp.uint8)
    exported = export_portably(classify, weights, images)
    about: dict[str, Any] = {
        "class_names": list(run.class_names),
        "image_shape": list(run.image_shape),
        "fit": run.fit,
        "bits": decoding_of(run.config)[0],
        "platforms": list(exported.platforms),
        "arguments": [[*sorted(weights), "images"][i] for i in exported.module_kept_var_idx],
    }
    with outputs.filled(out) as draft:
        if onnx or int8:
            from imgcls_jax.exporting.to_onnx.checked import write_onnx

            about["onnx"] = write_onnx(run, draft / "model.onnx", about, int8, data)
        (draft / "model.jaxexport").write_bytes(exported.serialize())
        (draft / "model.stablehlo").write_bytes(exported.mlir_module_serialized)
        (draft / "weights.safetensors").write_bytes(safetensors.numpy.save(weights))
        files.write_json(draft / "model.json", about)
    return about
