"""What differs between devices outside the layers: precision, compiler options and loops."""

import os
import platform
import re
import shutil
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, subjaxprs
from jaxtyping import Array

from imgcls_jax.layers import mode
from imgcls_jax.options import Precision


def resolve_precision(precision: Precision) -> Precision:
    """Turn "auto" into bfloat16 where the hardware has instructions for it, else float32."""
    if precision != "auto":
        return precision
    if jax.default_backend() == "cpu":
        native = "avx512_bf16" in cpu_info()
    else:
        capability = str(getattr(jax.devices()[0], "compute_capability", ""))
        native = not re.fullmatch(r"[1-7]\.\d", capability)  # NVIDIA before Ampere emulates it
    return "bfloat16" if native else "float32"


def apply_in_precision(
    precision: Precision, model: nn.Module, variables: dict, images: Array, **options: Any
) -> Any:
    """`model.apply`, computing in `precision` from float32 weights.

    An accelerator computes everything in bfloat16. A CPU gains only in matrix products, so there
    activations stay float32, and layers from plain linen do not change at all.
    """
    reduced = resolve_precision(precision) == "bfloat16"
    if reduced and jax.default_backend() != "cpu":
        params, images = jax.tree.map(
            lambda array: array.astype(jnp.bfloat16), (variables["params"], images)
        )
        variables = variables | {"params": params}
    with mode.bfloat16_products(reduced):
        return model.apply(variables, images, **options)


def compiler_options() -> dict[str, Any]:
    wide = jax.default_backend() == "cpu" and "avx512f" in cpu_info()
    return {"xla_cpu_prefer_vector_width": 512} if wide else {}


def can_loop_on_device(step: ClosedJaxpr) -> bool:
    """Whether `step` keeps its speed inside a `fori_loop`.

    Inside one, XLA runs the weight gradient of its own CPU convolution 150 times slower.
    """
    return jax.default_backend() != "cpu" or not _convolves(step.jaxpr)


def _convolves(jaxpr: Jaxpr) -> bool:
    here = any(equation.primitive is jax.lax.conv_general_dilated_p for equation in jaxpr.eqns)
    return here or any(map(_convolves, subjaxprs(jaxpr)))


def describe_device() -> str:
    name = re.search(r"model name\s*: (.*)", cpu_info())
    cpu = f"CPU ({name[1] if name else platform.machine()})"
    kind = cpu if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
    devices, processes = jax.device_count(), jax.process_count()
    if processes > 1:
        return f"{devices} x {kind} in {processes} processes"
    return f"{devices} x {kind}" if devices > 1 else kind


def unused_gpu_advice() -> str | None:
    """What to install on a machine that has an NVIDIA driver but computes on its CPU."""
    if (
        jax.default_backend() != "cpu"
        or os.environ.get("JAX_PLATFORMS")
        or not shutil.which("nvidia-smi")
    ):
        return None
    return (
        "This machine has an NVIDIA driver, but JAX sees no GPU. In the project's folder, run "
        'pip install -e ".[cuda13]" (driver 580 or newer) or pip install -e ".[cuda12]".'
    )


def cpu_info() -> str:
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else ""
