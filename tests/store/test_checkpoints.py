"""What orbax does not promise by itself."""

import threading

import numpy as np
import pytest
from helpers import tiny_experiment

from imgcls_jax import UserError, run
from imgcls_jax.store import checkpoints
from imgcls_jax.store.checkpoints import Progress

WEIGHTS = {"params": {"kernel": np.arange(6.0)}}


def write(folder, steps):
    with checkpoints.writer(folder) as save:
        for step in range(1, steps + 1):
            save(WEIGHTS, WEIGHTS, Progress(step), wait=False)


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
