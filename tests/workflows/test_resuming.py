"""Stopping a run, in every way, and going on."""

import csv
import os
import shlex
import shutil
import signal
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from helpers import (
    python,
    start_python,
    stop_at,
    tiny_experiment,
    wait_for,
    without_times,
    write_photos,
)

from imgcls_jax import UserError, augment, evaluate, models, open_run, run
from imgcls_jax.run_folder import checkpoints
from imgcls_jax.runtime import files
from imgcls_jax.training import display, epoch_runner, fit
from imgcls_jax.training.fingerprint import fingerprint
from imgcls_jax.training.trainer import make_trainer
from imgcls_jax.training.validation import Validator

pytestmark = [
    pytest.mark.usefixtures("no_report"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU repeats its bits"),
]

# It saves after every step, so most kills land in a save.
SCRIPT = """
from helpers import tiny_experiment
from imgcls_jax import main
from imgcls_jax.reports import page
from imgcls_jax.training import epoch_runner

epoch_runner.SECONDS_PER_CALL, page.write_report = 0, lambda *_: None
main(tiny_experiment("", checkpoint_minutes=0))
"""


def saved_steps(folder):
    return [int(x.name) for x in folder.glob("checkpoints/*") if x.name.isdecimal()]


def assert_same_run(folder, finished):
    np.testing.assert_equal(open_run(folder).variables, finished.variables)
    ours, theirs = (
        without_times(csv.DictReader((x / "metrics.csv").read_text().splitlines()))
        for x in (folder, finished.folder)
    )
    assert ours == theirs


@pytest.mark.slow
def test_killed_and_terminated_it_ends_as_an_unbroken_run(finished, photos, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    out, data = tmp_path / "run", shutil.copytree(photos, tmp_path / "photos")
    command = [script, "--data", data, "--out", out]
    moments = [
        lambda: (out / files.LOCK).exists(),  # before the data has been read
        lambda: saved_steps(out) and any(out.glob(f"checkpoints/{files.DRAFT}*")),  # during a save
        lambda: max(saved_steps(out), default=0) >= 5,
    ]
    for number, moment in enumerate(moments):
        with start_python(*command, *["--resume"] * bool(number)) as process:
            wait_for(moment, process)
            process.send_signal(signal.SIGTERM if number == 2 else signal.SIGKILL)
            errors = process.stderr.read()
    assert process.returncode == 143, errors
    assert (out / "figures/curves.png").exists() and open_run(out).history
    resumed = python(*shlex.split(errors.splitlines()[-1])[1:])
    assert resumed.returncode == 0, resumed.stderr
    assert_same_run(out, finished)


def test_ctrl_c_saves_within_an_epoch_and_only_the_same_run_goes_on(
    finished, photos, tmp_path, monkeypatch
):
    experiment, out = tiny_experiment(photos), tmp_path / "run"
    stop_at(8, experiment, out, monkeypatch)
    assert max(saved_steps(out)) == 8 and len(open_run(out).history) == 2
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def adam(schedule):  # under the same name, so the settings look the same
        return optax.adam(schedule, b1=0.8)

    refusals = {
        r"learning_rate was 0\.02 and is now 0\.5": {"learning_rate": 0.5},
        "images or labels .* differ": {"data": str(write_photos(tmp_path / "other", seed=1))},
        "code of the optimizer has changed": {"optimizer": adam},
    }
    for message, changes in refusals.items():
        with pytest.raises(UserError, match=message):
            run(replace(experiment, **changes), out, resume=True)
    with files.lock_directory(out), pytest.raises(UserError, match="Another process"):
        run(experiment, out, resume=True)
    moved = str(shutil.copytree(photos, tmp_path / "moved"))
    again = replace(experiment, comment="again", checkpoint_minutes=1, data=moved)
    assert run(again, out, resume=True).config["source"] == moved
    assert_same_run(out, finished)


@pytest.mark.slow
def test_a_long_epoch_is_saved_as_often_as_asked(photos, tmp_path, monkeypatch):
    saved, now, probe = [], [0], Validator.probe

    def a_step_a_minute(*_):
        return lambda step: now.append(now[-1] + 60)

    def noting(self, weights, step):
        saved.append(step)
        return probe(self, weights, step)

    monkeypatch.setattr(epoch_runner, "SECONDS_PER_CALL", 0)
    monkeypatch.setattr(fit, "time", SimpleNamespace(perf_counter=lambda: now[-1]))
    monkeypatch.setattr(display, "_progress_reporter", a_step_a_minute)
    monkeypatch.setattr(Validator, "probe", noting)
    run(tiny_experiment(photos, batch_size=4, epochs=1, checkpoint_minutes=4), tmp_path)
    assert saved == [4, 8, 11]


def test_the_script_that_is_kept_is_the_one_that_took_the_first_step(photos, tmp_path):
    experiment, out, script = tiny_experiment(photos, epochs=1), tmp_path / "run", tmp_path / "a.py"
    script.write_text("killed before a checkpoint")
    run(experiment, out, script=script)
    shutil.rmtree(out / "checkpoints")
    for text in ("trained", "resumed"):
        script.write_text(text)
        run(experiment, out, script=script, resume=True)
    assert (out / "script.py").read_text() == "trained"


class Edited(nn.Module):
    num_classes: int
    rate: float = 0.1
    stops: bool = False

    @nn.compact
    def __call__(self, images, *, train):
        x = nn.Dense(4)(images.mean((1, 2)))
        x = nn.Dropout(self.rate, deterministic=not train)(x)
        return nn.Dense(self.num_classes)(jax.lax.stop_gradient(x) if self.stops else x)


def weighted(*weights):
    return lambda logits, labels: optax.l2_loss(logits, labels) @ np.array(weights)


def test_the_fingerprint_names_the_part_that_was_edited():
    base = tiny_experiment("", model=Edited, loss=weighted(1.0, 2, 3), augment=augment.padded_crop)

    def digests(**changes):
        images, labels = np.zeros((9, 4, 4, 1), np.uint8), np.zeros(9, np.int32)
        trainer = make_trainer(replace(base, **changes), images, labels, 3)
        return fingerprint(trainer, jax.eval_shape(trainer.initial_state), "")

    original = digests()
    edits = [
        ([], {"augment": lambda key, renamed: augment.padded_crop(key, renamed)}),
        (["model"], {"model": partial(Edited, rate=0.2)}),
        (["model"], {"model": partial(Edited, stops=True)}),
        (["augmentation"], {"augment": partial(augment.padded_crop, padding=3)}),
        (["loss"], {"loss": weighted(1.0, 2, 4)}),
        (["metrics"], {"metrics": {"more": optax.softmax_cross_entropy}}),
        (["schedule", "optimizer"], {"schedule": optax.cosine_decay_schedule}),
    ]
    for parts, changes in edits:
        changed = [part for part, x in digests(**changes).items() if x != original[part]]
        assert changed == parts + ["training step"] * bool(parts)


def test_resuming_never_swaps_the_model_under_a_finished_run(photos, tmp_path):
    def signed(sign):
        return tiny_experiment(
            photos,
            epochs=1,
            model=lambda num_classes: models.MLP(num_classes, (8,), lambda x: sign * x),
        )

    loss = run(signed(1), tmp_path).result["test_loss"]
    with pytest.raises(UserError, match="other logits"):
        run(signed(-1), tmp_path, resume=True)
    assert evaluate(open_run(tmp_path)).loss == loss
    (tmp_path / "graph.stablehlo").write_bytes(b"damaged")
    assert evaluate(run(signed(1), tmp_path, resume=True)).loss == loss


@pytest.mark.slow
def test_a_save_that_fails_leaves_the_earlier_ones(finished, photos, tmp_path, monkeypatch):
    experiment, out = tiny_experiment(photos), tmp_path / "run"
    stop_at(4, experiment, out, monkeypatch)
    before = saved_steps(out)
    save = checkpoints.ocp.training.Checkpointer.save_checkpointables

    def without_room(*args, **options):
        raise OSError(28, os.strerror(28))

    with monkeypatch.context() as patch, pytest.raises(UserError, match="the disk is full"):
        patch.setattr(checkpoints.ocp.training.Checkpointer, save.__name__, without_room)
        run(experiment, out, resume=True)
    assert saved_steps(out) == before
    run(experiment, out, resume=True)
    assert_same_run(out, finished)
