"""What to tell a user whose GPUs are idle, or badly used."""

import math
import os
import re
import subprocess
from importlib.metadata import PackageNotFoundError, version

import jax

from imgcls_jax.runtime import devices

CUDA13_DRIVER, CUDA13_CARD = 580, 7.5  # the oldest driver and compute capability that it supports
MIN_PIXELS_PER_GPU = 2**17  # in a step: 128 images of 32x32


def mismatched_plugin() -> str | None:
    """pip upgrades jax without the CUDA plugin that Colab and Kaggle come with."""
    plugins, wanted = cuda_plugins(), version("jaxlib")
    if not plugins or wanted in plugins.values() or _wants_cpu():
        return None
    extra, found = max(plugins.items())
    return (
        f"Warning: jaxlib is {wanted} but its CUDA plugin is {found}, so JAX cannot use a GPU. "
        f'Run pip install "jax[{extra}]=={version("jax")}". Then restart Python.'
    )


def unused_gpu() -> str | None:
    """What to install on a machine that has an NVIDIA GPU but computes on its CPU."""
    if not devices.target().is_cpu or _wants_cpu() or mismatched_plugin():
        return None
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (cards := _cards()):
        return None
    recent = all(driver >= CUDA13_DRIVER and card >= CUDA13_CARD for driver, card in cards)
    extra = "cuda13" if recent else "cuda12"
    others = [name for name in cuda_plugins() if name != extra]
    removal = "".join(f"pip uninstall jax-{x}-plugin jax-{x}-pjrt, and then " for x in others)
    return (
        "This machine has an NVIDIA GPU, but JAX does not see it. "
        f'Run {removal}pip install "jax[{extra}]=={version("jax")}".'
    )


def small_batch(batch_shape: tuple[int, ...]) -> str | None:
    """Advice if batches of shape (images, height, width, channels) are spread too thinly."""
    chosen = devices.target()
    count = len(chosen.devices)
    if count == 1 or not chosen.accelerator or jax.process_count() > 1:
        return None
    if math.prod(batch_shape[:3]) >= count * MIN_PIXELS_PER_GPU:
        return None
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return (
        f"Each of the {count} devices gets only {math.ceil(batch_shape[0] / count)} images a step, "
        f"so one alone may be faster. To use one GPU, set CUDA_VISIBLE_DEVICES={first}."
    )


def cuda_plugins() -> dict[str, str]:
    """The version of each CUDA plugin that is installed, by the name of its extra."""
    found = {}
    for extra in ("cuda12", "cuda13"):
        try:
            found[extra] = version(f"jax-{extra}-plugin")
        except PackageNotFoundError:
            continue
    return found


def _wants_cpu() -> bool:
    return jax.config.values["jax_platforms"] == "cpu"


def _cards() -> list[tuple[int, float]]:
    """The driver's major version and the compute capability, for each GPU."""
    command = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=10, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = re.findall(r"^(\d+)[\d.]*, *(\d+\.\d+)", listing.stdout, re.M)
    return [(int(driver), float(card)) for driver, card in rows]
