"""A message names the true cause, and its advice works."""

import os
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import noise, tiny_experiment, write_photos

from imgcls_jax import UserError, evaluate, main, models, open_run, run
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.run_folder import checkpoints
from imgcls_jax.training import epoch_runner

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize(
    ("what", "extra"), [("loss", lambda x: jnp.log(0 * x)), ("gradient", lambda x: jnp.sqrt(0 * x))]
)
def test_a_nan_before_any_update_is_not_blamed_on_the_rate(photos, tmp_path, what, extra):
    def loss(logits, labels):
        return optax.softmax_cross_entropy(logits, labels) + extra(logits[:, 0] ** 2)

    with pytest.raises(UserError, match=f"The {what} of step 1 is not finite") as error:
        run(tiny_experiment(photos, loss=loss), tmp_path)
    assert "--learning-rate" not in str(error.value)


@pytest.mark.parametrize("resume", [False, True])
def test_the_advice_to_lower_the_rate_can_be_followed_in_the_same_folder(photos, tmp_path, resume):
    experiment = tiny_experiment(photos, model=models.MLP, optimizer=optax.sgd, epochs=1)
    with pytest.raises(UserError, match=r"Try a lower --learning-rate\.$"):
        run(replace(experiment, learning_rate=1e30), tmp_path)
    assert run(experiment, tmp_path, resume=resume).config["settings"]["learning_rate"] == 0.02


@contextmanager
def unreadable(path, monkeypatch):
    """File modes do not bind root, which CI often is."""

    def refusing(function):
        def call(target, *args, **options):
            if Path(target) == path:
                raise PermissionError(13, "Permission denied", str(path))
            return function(target, *args, **options)

        return call

    access = os.access
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", refusing(Path.read_bytes))
        patch.setattr(checkpoints.ocp, "load", refusing(checkpoints.ocp.load))
        patch.setattr(os, "access", lambda x, *a, **k: Path(x) != path and access(x, *a, **k))
        yield


def test_a_checkpoint_without_permission_is_not_called_damaged(finished, monkeypatch):
    path = finished.folder / "checkpoints" / str(finished.best["step"])
    with unreadable(path, monkeypatch), pytest.raises(UserError, match="lack the permission"):
        open_run(finished.folder)


def test_an_image_without_permission_is_read_once_that_is_given(tmp_path, monkeypatch):
    with unreadable(write_photos(tmp_path, each=2) / "red/0_0.png", monkeypatch):
        assert "permission" in load_dataset(tmp_path).problems[0].reason
    assert len(load_dataset(tmp_path)) == 6


class Faulty(nn.Module):
    num_classes: int
    fault: object

    @nn.compact
    def __call__(self, images, *, train):
        self.fault()
        return nn.Dense(self.num_classes)(images.mean((1, 2)))


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(lambda: 1 / 0, ZeroDivisionError), (Path("no such table").read_bytes, FileNotFoundError)],
)
def test_a_fault_in_the_users_own_code_keeps_its_traceback(photos, tmp_path, fault, kind):
    with pytest.raises(kind):
        main(tiny_experiment(photos, model=partial(Faulty, fault=fault)), ["--out", str(tmp_path)])


def test_running_out_of_memory_names_the_flags_that_help(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(
        epoch_runner.EpochRunner, "run_epoch", lambda *_: jnp.ones(2**50).block_until_ready()
    )
    with pytest.raises(UserError, match=r"not enough memory.*--accumulate.*--image-size"):
        run(tiny_experiment(photos), tmp_path)


def test_a_dangling_link_called_runs_is_named(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").symlink_to("unplugged")
    with pytest.raises(UserError, match="runs is a link that leads nowhere"):
        run(tiny_experiment(photos))


@pytest.mark.slow
def test_scoring_thousands_of_classes_never_holds_all_their_logits(tmp_path):
    count = 5000
    labels = np.tile(np.arange(count), 6)
    arrays = {"x_train": noise(2 * count, 2, 2, 3), "y_train": labels[: 2 * count]}
    np.savez(tmp_path / "a.npz", **arrays, x_test=noise(6 * count, 2, 2, 3, seed=1), y_test=labels)
    model = partial(models.MLP, hidden=(4,))
    experiment = tiny_experiment(tmp_path / "a.npz", model=model, epochs=1, batch_size=1000)
    finished = run(experiment, tmp_path / "run")
    tracemalloc.start()
    try:
        evaluate(finished)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(labels) * count / 3
    finally:
        tracemalloc.stop()
    assert (finished.folder / "held_out.npz").stat().st_size < 2**20
