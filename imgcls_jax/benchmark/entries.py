"""Who takes part in a race, and with which settings."""

import subprocess
from typing import Any, NamedTuple

from imgcls_jax.errors import UserError
from imgcls_jax.runtime import devices, terminal

OURS = "imgcls-jax"
# What `prepare_process` does for us, for the tuned peers.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class Entry(NamedTuple):
    module: str
    options: dict[str, Any]  # for the module's `build`
    environment: dict[str, str]
    python: str | None = None  # if it is not this interpreter


def own_entries() -> dict[str, Entry]:
    """Ours and plain Flax, which takes mixed precision where that is faster: not on a CPU."""
    mixed = not devices.target().is_cpu and devices.resolve_precision("auto") == "bfloat16"
    return {OURS: Entry("ours", {}, {}), "plain Flax": Entry("plain_flax", {"bfloat16": mixed}, {})}


def peer_entries(python: str, *, only_tuned: bool = False) -> dict[str, Entry]:
    """Those that `python` has. bfloat16 races only on hardware that has it.

    `only_tuned` leaves out the tutorials' settings, and float32 where there is bfloat16.
    """
    best, entries = devices.resolve_precision("auto"), {}
    allocator = ALLOCATOR if devices.target().is_cpu else {}
    for library, module in (("Keras", "keras"), ("PyTorch", "torch")):
        find = f"import importlib.util as u, sys; sys.exit(u.find_spec('{module}') is None)"
        if subprocess.run([python, "-c", find], check=False).returncode:
            terminal.say(f"Not racing {module}, which {python} does not have.")
            continue
        if not only_tuned:
            entries[library] = Entry(f"with_{module}", {}, {}, python)
        for precision in [best] if only_tuned else dict.fromkeys(["float32", best]):
            options = {"tuned": True, "bfloat16": precision == "bfloat16"}
            tuned = Entry(f"with_{module}", options, allocator, python)
            entries[f"{library} tuned, {precision}"] = tuned
        if module == "torch":
            compiled = tuned._replace(options=tuned.options | {"compiled": True})
            entries[f"{library} tuned, {best}, compiled"] = compiled
    if not entries:
        raise UserError('There is no peer to race. Run pip install -e ".[peers]".')
    if best != "float32" and not only_tuned:
        entries[f"{OURS}, float32"] = Entry("ours", {"precision": "float32"}, {})
    return entries
