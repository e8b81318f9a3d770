"""Settings that last for the whole process: the allocator, and the compilation cache."""

import ctypes
import mmap
import os
import platform
from functools import cache
from importlib.util import find_spec

import jax

from imgcls_jax.runtime import compilation_cache, devices, gpu_advice, terminal


@cache
def prepare_process() -> None:
    """Apply the settings, once. They work best if JAX has not yet computed anything."""
    if advice := gpu_advice.mismatched_plugin():  # before JAX loads it, which may be fatal
        terminal.say(advice)
    if jax.distributed.is_initialized():
        compile_separately()
    else:
        compilation_cache.enable()
    if _may_tune_allocator():
        _keep_freed_memory()


def release_free_memory() -> None:
    """Hand back to the system what the compiler has freed, which the allocator would keep."""
    if _may_tune_allocator():
        ctypes.CDLL(None).malloc_trim(0)


def compile_separately() -> None:
    """Have each process of a job compile all of its own code.

    By default they share out the tuning of GPU kernels. A process then waits a day for the share of
    one that found the program in its cache, or that never compiles it.
    """
    flag, flags = "--xla_gpu_shard_autotuning=false", os.environ.get("XLA_FLAGS", "")
    if flag not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {flag}".strip()
    jax.config.update("jax_enable_compilation_cache", False)  # XLA may have read its flags already


def _may_tune_allocator() -> bool:
    wanted = os.environ.get("IMGCLS_TUNE_ALLOCATOR") != "0" and platform.libc_ver()[0] == "glibc"
    return wanted and _is_on_cpu()


def _is_on_cpu() -> bool:
    """Asking JAX starts its threads, which would keep their arenas. So ask only if unsure."""
    return not (find_spec("jax_plugins") or find_spec("libtpu")) or devices.target().is_cpu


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
