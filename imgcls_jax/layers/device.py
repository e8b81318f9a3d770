"""What differs between devices outside the layers: precision, compiler options, the allocator."""

import ctypes
import mmap
import os
import platform
import re
import shutil
import zlib
from functools import cache
from pathlib import Path
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, subjaxprs
from jaxtyping import Array

from imgcls_jax import files
from imgcls_jax.layers import mode

Precision = Literal["auto", "float32", "bfloat16"]


def resolve_precision(precision: Precision) -> Precision:
    """Turn "auto" into bfloat16 where the hardware has instructions for it, else float32."""
    if precision != "auto":
        return precision
    if jax.default_backend() == "cpu":
        native = "avx512_bf16" in _cpu_info()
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
    wide = jax.default_backend() == "cpu" and "avx512f" in _cpu_info()
    return {"xla_cpu_prefer_vector_width": 512} if wide else {}


def can_loop_on_device(step: ClosedJaxpr) -> bool:
    """Whether `step` keeps its speed inside a `fori_loop`.

    Inside one, XLA runs the weight gradient of its own CPU convolution 150 times slower.
    """
    return jax.default_backend() != "cpu" or not _convolves(step.jaxpr)


def _convolves(jaxpr: Jaxpr) -> bool:
    here = any(equation.primitive is jax.lax.conv_general_dilated_p for equation in jaxpr.eqns)
    return here or any(map(_convolves, subjaxprs(jaxpr)))


@cache
def prepare_process() -> None:
    """Settings that last for the process. They work best if JAX has not yet computed anything."""
    if platform.libc_ver()[0] == "glibc":
        _keep_freed_memory()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        # A cluster's machines share a home folder, but not always their instruction sets.
        features = re.findall(r"^(?:flags|Features).*", _cpu_info(), re.M)[:1]
        folder = files.data_folder() / "compiled" / f"{zlib.crc32(str(features).encode()):08x}"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def _keep_freed_memory() -> None:
    """XLA frees its scratch memory after each call. Faulting it back in is a third of a step."""
    libc = ctypes.CDLL(None)
    trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
    for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
        libc.mallopt(option, value)
    # Ask for huge pages in the next stretch of the heap. It takes no memory until it is used.
    libc.malloc.restype = ctypes.c_void_p
    size = 2**31
    if start := libc.malloc(ctypes.c_size_t(size)):
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def describe_device() -> str:
    name = re.search(r"model name\s*: (.*)", _cpu_info())
    cpu = f"CPU ({name[1] if name else platform.machine()})"
    kind = cpu if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
    devices, processes = jax.device_count(), jax.process_count()
    return f"{devices} x " * (devices > 1) + kind + f" in {processes} processes" * (processes > 1)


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


def _cpu_info() -> str:
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else ""
