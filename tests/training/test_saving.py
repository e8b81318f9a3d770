"""Training goes on while checkpoints are written, and a kill loses only what the manual says."""

import csv
import threading
import time
from dataclasses import replace
from subprocess import DEVNULL

import jax
import numpy as np
import pytest
from helpers import start_python, tiny_experiment, wait_for

from imgcls_jax import UserError, models, open_run, run
from imgcls_jax.data.dataset import PixelFile
from imgcls_jax.run_folder import checkpoints
from imgcls_jax.run_folder.checkpoints import Progress
from imgcls_jax.training import saving
from imgcls_jax.training.validation import Validator

pytestmark = pytest.mark.usefixtures("no_report")


def test_a_slow_disk_holds_up_no_epoch_and_costs_no_best_weights(photos, tmp_path, monkeypatch):
    def unlearn(key, batch):
        return batch.replace(labels=jax.numpy.roll(batch.labels, batch.epoch // 3, axis=1))

    experiment = tiny_experiment(photos, model=models.MLP, augment=unlearn, epochs=6)
    expected = run(replace(experiment, on_epoch=lambda *_: None), tmp_path / "waiting")
    trained, written = threading.Event(), []
    write, probe = checkpoints.write, Validator.probe

    def write_after_training(folder, weights, state, progress):
        assert trained.wait(60), "the loop waited for a write"
        written.append(progress.step)
        write(folder, weights, state, progress)

    def note_the_end(self, weights, step):
        if step == 18:
            trained.set()
        return probe(self, weights, step)

    monkeypatch.setattr(checkpoints, "write", write_after_training)
    monkeypatch.setattr(Validator, "probe", note_the_end)
    finished = run(experiment, tmp_path / "run")
    assert 3 < finished.best["step"] < 18 and written == [3, finished.best["step"], 18]
    for ours, theirs in zip(
        *map(jax.tree.leaves, (finished.variables, expected.variables)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_checkpoint_that_waits_is_written_while_the_next_epoch_runs(monkeypatch):
    monkeypatch.setattr(saving, "SECONDS_BETWEEN_WRITES", 0.05)
    written = []
    saver = saving.Saver(lambda waiting: written.extend(x.progress.step for x in waiting))
    for step in (1, 2):
        saver.save(saving.Checkpoint({}, {}, Progress(step)))
    deadline = time.monotonic() + 30
    while written != [1, 2]:
        assert time.monotonic() < deadline
        saver.poll()
    saver.close()


def test_a_write_that_fails_stops_the_run_soon(photos, tmp_path, monkeypatch):
    def fail(*_):
        raise UserError("the disk is full")

    monkeypatch.setattr(checkpoints, "write", fail)
    with pytest.raises(UserError, match="the disk is full"):
        run(tiny_experiment(photos, model=models.MLP, epochs=100_000), tmp_path)
    assert not (tmp_path / "metrics.csv").exists()


SCRIPT = """
from helpers import tiny_experiment
from imgcls_jax import main, models
from imgcls_jax.training import saving

saving.SECONDS_BETWEEN_WRITES = 0.1
main(tiny_experiment("", model=models.MLP, epochs=100_000))
"""


@pytest.mark.slow
def test_a_kill_loses_no_epoch_that_metrics_csv_lists(photos, tmp_path):
    def listed():
        path = tmp_path / "metrics.csv"
        return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []

    with start_python("-c", SCRIPT, "--data", photos, "--out", tmp_path, stderr=DEVNULL) as process:
        wait_for(lambda: len(listed()) > 30, process)
        process.kill()
    killed = open_run(tmp_path)
    assert len(killed.history) >= len(listed())
    assert killed.best == min(killed.history, key=lambda row: row["validation_loss"])


def test_later_epochs_read_no_image(photos, tmp_path, monkeypatch, each_route):
    read, counts, images = PixelFile.read, [], [0]

    def counting(self, rows):
        images[0] += np.size(rows)
        return read(self, rows)

    monkeypatch.setattr(PixelFile, "read", counting)
    run(tiny_experiment(photos, epochs=3, on_epoch=lambda *_: counts.append(images[0])), tmp_path)
    assert counts[0] == counts[2] > 0
