"""The race's fairness, and the GPU report in its small mode."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import python

from imgcls_jax.benchmark.entries import OURS, own_entries
from imgcls_jax.benchmark.race import check_alike, one_gpu, race
from imgcls_jax.benchmark.worker import seconds_each
from imgcls_jax.errors import UserError

REPORT = Path(__file__).parents[1] / "benchmarks" / "gpu_report.py"


def test_a_contender_is_timed_by_its_own_clock():
    calls = []
    assert seconds_each(lambda: calls.append(1), at_least=1, clock=lambda: len(calls) / 4) == 0.25
    assert len(calls) == 4


def test_a_peer_on_another_device_or_with_another_network_is_refused():
    ours = {"count": 5, "device": "NVIDIA T4"}
    check_alike({OURS: ours, "Keras": ours})
    with pytest.raises(UserError, match="Keras computes on cpu but imgcls-jax on NVIDIA T4"):
        check_alike({OURS: ours, "Keras": ours | {"device": "cpu"}})
    with pytest.raises(UserError, match="Keras has built another network"):
        check_alike({OURS: ours, "Keras": ours | {"count": 6}})


@pytest.mark.parametrize(("visible", "first"), [(None, "0"), ("3,1", "3"), ("", "")])
def test_all_contenders_get_the_first_visible_gpu(monkeypatch, visible, first):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert one_gpu() == {"CUDA_VISIBLE_DEVICES": first}


@pytest.mark.slow
def test_the_small_report_has_every_part_and_goes_on_past_a_failure(tmp_path):
    done = python(REPORT, "--small", "--minutes", 30, "--out", tmp_path)
    jobs = {x["job"]: x for x in json.loads((tmp_path / "report.json").read_text())["jobs"]}
    failed = {name: job["error"] for name, job in jobs.items() if job["error"]}
    without_torch = {"airbench eager": "failed: ModuleNotFoundError: No module named 'torch'"}
    assert failed == ({} if find_spec("torch") else without_torch)
    assert done.returncode == bool(failed)

    parts = list(dict.fromkeys(job["part"] for job in jobs.values()))
    assert parts == ["machine", "tests", "run", "race", "recipe", "options"]
    (run,), (recipe,) = jobs["stop_and_resume"]["rows"], jobs["our_recipe"]["rows"]
    assert run["test_accuracy"] == run["evaluated_again"]
    assert recipe["seconds_with_compilation"] > recipe["seconds_without"]
    assert recipe["mean_accuracy_with_tta"] > 0.3
    text = (tmp_path / "report.md").read_text()
    assert "| mnist_mlp | plain Flax |" in text and "figures mean nothing" in text


def test_the_report_keeps_to_its_time(tmp_path):
    done = python(REPORT, "--small", "--minutes", 0.025, "--out", tmp_path)
    assert done.returncode
    jobs = json.loads((tmp_path / "report.json").read_text())["jobs"]
    assert all(job["error"].startswith(("stopped after", "skipped")) for job in jobs[1:])
    assert sum(job["seconds"] for job in jobs) < 30


@pytest.mark.parametrize(
    ("setting", "contenders"),
    [
        ("accumulate=2", [OURS]),
        (
            "optimizer=lambda x: sam(optax.sgd(x), optax.sgd(0.1), opaque_mode=True)",
            [OURS, "plain Flax"],
        ),
    ],
)
@pytest.mark.slow
def test_only_those_that_can_take_the_same_step_are_raced(photos, tmp_path, setting, contenders):
    (tmp_path / "idea.py").write_text(
        "import optax\nfrom optax.contrib import sam\nfrom imgcls_jax import Experiment, models\n"
        f"experiment = Experiment(data={str(photos)!r}, model=models.MLP, {setting})"
    )
    rows = race(tmp_path / "idea.py", {}, 1, own_entries())
    assert [row["contender"] for row in rows] == contenders
