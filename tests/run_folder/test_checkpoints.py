"""What orbax does not promise by itself."""

import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from helpers import python, tiny_experiment

from imgcls_jax import UserError, run
from imgcls_jax.run_folder import checkpoints
from imgcls_jax.run_folder.checkpoints import Progress

WEIGHTS = {"params": {"kernel": np.arange(6.0)}}


def write(folder, steps):
    for step in range(1, steps + 1):
        checkpoints.write(folder, WEIGHTS, WEIGHTS, Progress(step))


def test_a_save_leaves_no_thread_behind(tmp_path):
    write(tmp_path / "warm-up", 1)
    before = threading.active_count()
    write(tmp_path / "run", 8)
    assert threading.active_count() < before + 4


@pytest.mark.parametrize("name", ["[thesis] 2/run", "link/../run", "what? é*"])
def test_weights_come_back_from_any_folder_and_after_a_move(tmp_path, name):
    (tmp_path / "far/away").mkdir(parents=True)
    (tmp_path / "link").symlink_to("far/away")
    write(tmp_path / name, 1)
    np.testing.assert_equal(checkpoints.load_weights(tmp_path / name, 1), WEIGHTS)
    moved = (tmp_path / name).rename(tmp_path / "old [2]")
    np.testing.assert_equal(checkpoints.load_weights(moved, 1), WEIGHTS)


def test_a_backslash_is_refused_before_anything_is_saved(tmp_path):
    with pytest.raises(UserError, match="backslash"):
        run(tiny_experiment("fashion_mnist_sample"), tmp_path / "runs\\first")
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_that_a_newer_one_replaced_is_not_called_damaged(tmp_path):
    write(tmp_path, 2)
    with pytest.raises(UserError, match="still training"):
        checkpoints.load_weights(tmp_path, 1)


NO_LOCKS = """
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>
int flock(int file, int operation) { errno = ENOSYS; return -1; }
static int control(int file, int command, long argument) {
    int locks = command == F_SETLK || command == F_SETLKW;
    if (locks || command == F_OFD_SETLK || command == F_OFD_SETLKW) return flock(file, 0);
    return syscall(SYS_fcntl, file, command, argument);
}
int short_name(int, int, long) __asm__("fcntl") __attribute__((alias("control")));
int long_name(int, int, long) __asm__("fcntl64") __attribute__((alias("control")));
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_a_drive_without_locks_takes_checkpoints(tmp_path):
    """A preloaded library refuses every lock, as Lustre does when it is mounted without them."""
    (tmp_path / "shim.c").write_text(NO_LOCKS)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "shim.so", "shim.c"], cwd=tmp_path, check=True)
    script = """
import sys, pathlib, numpy
from imgcls_jax.runtime import files
from imgcls_jax.run_folder.checkpoints import Progress, write
folder, weights = pathlib.Path(sys.argv[1]), {"params": {"kernel": numpy.arange(6.0)}}
assert not files.has_locks(folder)
for name in ("run", "[run]"):
    write(folder / name, weights, weights, Progress(1))
"""
    done = python("-c", script, tmp_path, env=os.environ | {"LD_PRELOAD": f"{tmp_path}/shim.so"})
    assert done.returncode == 0, done.stderr
    for name in ("run", "[run]"):
        np.testing.assert_equal(checkpoints.load_weights(tmp_path / name, 1), WEIGHTS)
