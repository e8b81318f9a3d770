"""The devices that code is compiled for, and the route that it takes on them.

There are two routes. The CPU's has tuned layers, float32 activations and loops of any length. The
accelerator's has linen's convolutions, the whole model in bfloat16, and loops of a fixed length.
All code asks `target()` which one applies, so a CPU can run, and test, the accelerator's too.
"""

import os
import platform
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jax

from imgcls_jax.errors import UserError
from imgcls_jax.options import Precision

# A CPU reports no memory, and gains little from holding what the system's file cache has too.
CPU_DATA_BYTES = 2**30


@dataclass(frozen=True)
class Target:
    """Where compiled code runs.

    Attributes:
        devices: Those of all processes.
        accelerator: Whether code takes the accelerator's route.
        memory: The bytes that JAX may use on each device, or None on a CPU.
    """

    devices: tuple[Any, ...]
    accelerator: bool
    memory: int | None = None

    @property
    def is_cpu(self) -> bool:
        """Whether the hardware is a CPU, whichever route it takes."""
        return self.devices[0].platform == "cpu"


# Unlike a global, a user context is part of jit's cache key, so a change traces afresh.
_chosen = jax.make_user_context(default_value=None)


def target() -> Target:
    """The target of `compile_for`, or else all devices of JAX's default kind."""
    default = jax.config.values["jax_default_device"]
    return _chosen.value or _default_target(getattr(default, "platform", default))


def compile_for(chosen: Target) -> AbstractContextManager[Any]:
    """Trace for `chosen` inside this block. Its devices may be descriptions, with no hardware."""
    return _chosen(chosen)


@cache
def _default_target(kind: str | None) -> Target:
    route = os.environ.get("IMGCLS_ROUTE", "")
    if route not in ("", "accelerator"):
        raise UserError(f"IMGCLS_ROUTE must be accelerator or unset, not {route}.")
    local = jax.local_devices(backend=kind)
    accelerator = bool(route) or local[0].platform != "cpu"
    return Target(tuple(jax.devices(kind)), accelerator, min(_memory(local, "bytes_limit")) or None)


def _memory(devices: Sequence[Any], figure: str) -> list[int]:
    return [(device.memory_stats() or {}).get(figure, 0) for device in devices]


def bytes_free_for_data(reserved: int) -> int:
    """The bytes of images that may stay on each device: half of what is free beyond `reserved`."""
    chosen = target()
    if chosen.memory is None:
        return CPU_DATA_BYTES
    local = [device for device in chosen.devices if device.process_index == jax.process_index()]
    return (chosen.memory - max(_memory(local, "bytes_in_use")) - reserved) // 2


def resolve_precision(precision: Precision) -> Precision:
    """The precision that training takes on the target: float32, bfloat16 or int8."""
    if precision in ("float32", "bfloat16"):
        return precision
    wants_int8 = precision == "int8" or (precision == "int8_if_faster" and cpu_has("avx512_vnni"))
    if wants_int8 and not target().accelerator:
        return "int8"
    if target().is_cpu:
        native = target().accelerator or cpu_has("avx512_bf16")
    else:
        capability = str(getattr(target().devices[0], "compute_capability", ""))
        native = not re.fullmatch(r"[1-7]\.\d", capability)  # NVIDIA before Ampere emulates it
    return "bfloat16" if native else "float32"


def precision_note(precision: Precision) -> str | None:
    """What to tell someone who asked for int8, on a device where it does not help."""
    taken = resolve_precision(precision)
    if precision.startswith("int8") and taken != "int8":
        return f"int8 is not known to be faster on this device, so training uses {taken}."
    if taken == "int8" and not cpu_has("avx512_vnni"):
        return "This CPU has no AVX-512 VNNI, so int8 is likely to be slower than --precision auto."
    return None


def cpu_has(instructions: str) -> bool:
    """Whether the target is a CPU with these instructions, by Linux's name for them."""
    return target().is_cpu and instructions in cpu_info()


def describe() -> str:
    """The hardware in words, such as "4 x NVIDIA H100 80GB HBM3"."""
    chosen, name = target(), re.search(r"model name\s*: (.*)", cpu_info())
    kind = chosen.devices[0].device_kind
    if chosen.is_cpu:
        route = " on the accelerator's route" * chosen.accelerator
        kind = f"CPU ({name[1] if name else platform.machine()}){route}"
    count, processes = len(chosen.devices), jax.process_count()
    if processes > 1:
        return f"{count} x {kind} in {processes} processes"
    return f"{count} x {kind}" if count > 1 else kind


@cache
def cpu_info() -> str:
    """Linux's description of the processor, or nothing on other systems."""
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else ""
