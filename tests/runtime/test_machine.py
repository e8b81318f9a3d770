"""Advice, memory, the allocator and the compilation cache, on machines that the tests make up."""

import os
import time
from types import SimpleNamespace

import jax
import pytest
from helpers import python, write

from imgcls_jax.inference.batches import inference_batch_size
from imgcls_jax.runtime import compilation_cache, devices, files, gpu_advice, process

GIB = 2**30


def gpus(count=1, memory=60 * GIB, in_use=0, capability="9.0"):
    class Gpu:
        platform, process_index, compute_capability = "gpu", 0, capability

        def memory_stats(self):
            return {"bytes_in_use": in_use}

    return devices.compile_for(devices.Target((Gpu(),) * count, True, memory))


@pytest.fixture
def installed(monkeypatch):
    versions = {"jax": "0.12.2", "jaxlib": "0.12.2"}

    def version(name):
        if name not in versions:
            raise gpu_advice.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(gpu_advice, "version", version)
    monkeypatch.setattr(gpu_advice, "_wants_cpu", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with jax.default_device("cpu"):
        yield versions


@pytest.mark.parametrize(
    ("card", "extra"),
    [("580.82.07, 7.5", "cuda13"), ("580.82.07, 6.0", "cuda12"), ("550.54, 9.0", "cuda12")],
)
def test_an_unused_gpu_gets_the_cuda_that_suits_its_driver_and_age(
    card, extra, installed, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpu_advice.unused_gpu() is None
    write(tmp_path / "nvidia-smi", f"#!/bin/sh\necho '{card}'".encode()).chmod(0o700)
    assert f'pip install "jax[{extra}]==0.12.2"' in gpu_advice.unused_gpu()
    installed["jax-cuda13-plugin"] = "0.12.2"
    assert ("uninstall jax-cuda13-plugin" in gpu_advice.unused_gpu()) == (extra == "cuda12")


def test_a_plugin_that_was_left_behind_is_named(installed):
    assert gpu_advice.mismatched_plugin() is None
    installed["jax-cuda12-plugin"] = "0.7.2"
    assert '"jax[cuda12]==0.12.2"' in gpu_advice.mismatched_plugin()
    installed["jax-cuda12-plugin"] = "0.12.2"
    assert gpu_advice.mismatched_plugin() is None


def test_a_small_batch_on_several_gpus_is_pointed_out(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    with gpus(2):
        assert "CUDA_VISIBLE_DEVICES=2." in gpu_advice.small_batch((32, 32, 32, 3))
        assert gpu_advice.small_batch((32, 224, 224, 3)) is None
    with gpus(1):
        assert gpu_advice.small_batch((32, 32, 32, 3)) is None


def test_data_batches_and_precision_follow_the_device():
    with gpus(in_use=10 * GIB):
        assert devices.bytes_free_for_data(reserved=20 * GIB) == 15 * GIB
        assert [inference_batch_size((x, x, 3)) for x in (32, 96, 224)] == [512, 256, 64]
        assert devices.resolve_precision("auto") == "bfloat16"
    with gpus(memory=3 * GIB, in_use=GIB, capability="7.5"):
        assert devices.bytes_free_for_data(reserved=GIB) == GIB // 2
        assert inference_batch_size((224, 224, 3)) == 8
        assert devices.resolve_precision("auto") == "float32"


@pytest.mark.parametrize(
    ("flags", "asked", "taken", "note"),
    [
        ("avx512_bf16 avx512_vnni", "auto", "bfloat16", ""),
        ("avx512_bf16 avx512_vnni", "int8", "int8", ""),
        ("avx512_vnni", "int8_if_faster", "int8", ""),
        ("avx2", "int8", "int8", "slower"),
        ("avx2", "int8_if_faster", "float32", "uses float32"),
        (None, "int8", "bfloat16", "uses bfloat16"),
        (None, "int8_if_faster", "bfloat16", "uses bfloat16"),
    ],
)
def test_int8_is_taken_only_when_asked_for_and_only_on_a_cpu(
    flags, asked, taken, note, monkeypatch
):
    monkeypatch.setattr(devices, "cpu_info", lambda: flags or "avx512_vnni")
    with jax.default_device("cpu") if flags else gpus():
        said = devices.precision_note(asked)
        assert devices.resolve_precision(asked) == taken
    assert note in said if note else said is None


def test_the_allocator_is_tuned_only_on_a_cpu_and_can_be_left_alone(monkeypatch):
    tuned = []
    monkeypatch.setattr(process, "_keep_freed_memory", lambda: tuned.append(True))
    monkeypatch.setattr(process, "find_spec", lambda name: True)
    monkeypatch.setattr(process, "platform", SimpleNamespace(libc_ver=lambda: ["glibc"]))
    with gpus():
        process.prepare_process.__wrapped__()
    with jax.default_device("cpu"):
        for setting in ("0", ""):
            assert not tuned
            monkeypatch.setenv("IMGCLS_TUNE_ALLOCATOR", setting)
            process.prepare_process.__wrapped__()
    assert tuned


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("IMGCLS_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(files, "user_cache_folder", lambda: tmp_path / "own")
    (tmp_path / "data").mkdir(mode=0o755)
    return tmp_path / "data"


def test_compiled_code_is_kept_where_no_other_user_can_write(data, tmp_path):
    folder = compilation_cache.private_folder()
    assert folder.parent == data and folder.stat().st_mode & 0o777 == 0o700
    data.chmod(0o775)
    assert compilation_cache.private_folder().parent == tmp_path / "own"
    data.chmod(0o1777)  # others can add to it, so they may have been first
    folder.chmod(0o777)
    assert compilation_cache.private_folder().parent == tmp_path / "own"
    folder.rmdir()
    folder.symlink_to(tmp_path / "own" / folder.name)
    assert compilation_cache.private_folder().parent == tmp_path / "own"


def test_a_truncated_entry_is_replaced_without_a_warning(data):
    script = """
import jax
from imgcls_jax.runtime.process import prepare_process
prepare_process()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 1)(1)
"""
    assert python("-c", script).returncode == 0
    (entry,) = data.glob("compiled-*/*-cache")
    compilation_cache.remove_damaged_entries(entry.parent)
    entry.write_bytes(entry.read_bytes()[:100])
    assert "cache entry" not in python("-c", script).stderr
    assert entry.stat().st_size > 100


def test_only_drafts_of_this_machine_or_of_long_ago_are_cleared(tmp_path, monkeypatch):
    def left_by(machine):
        monkeypatch.setattr(files.socket, "gethostname", lambda: machine)
        writing = files.atomic(tmp_path / "target")
        return writing, write(writing.__enter__(), b"half")

    (_a, ours), (_b, theirs), (_c, old) = map(left_by, ("here", "there", "gone"))
    for path in (old, old.parent):
        os.utime(path, (0, time.time() - 2 * files.SECONDS_UNTIL_ABANDONED))
    monkeypatch.setattr(files.socket, "gethostname", lambda: "here")
    with files.lock_directory(tmp_path):
        assert [path.exists() for path in (ours, theirs, old)] == [False, True, False]
