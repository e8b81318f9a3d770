"""Settings that last for the whole process: the allocator, and the compilation cache."""

import ctypes
import mmap
import platform
import re
import zlib
from functools import cache

import jax

from imgcls_jax import files
from imgcls_jax.layers.device import cpu_info


@cache
def prepare_process() -> None:
    """They work best if JAX has not yet computed anything."""
    if platform.libc_ver()[0] == "glibc":
        _keep_freed_memory()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        # A cluster's machines share a home folder, but not always their instruction sets.
        features = re.findall(r"^(?:flags|Features).*", cpu_info(), re.M)[:1]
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
