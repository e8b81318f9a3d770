"""Seeds, comparisons, the range test and callbacks."""

import json
import logging
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import optax
import pytest
from helpers import tiny_experiment, write, write_photos
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from tensorboardX.proto.event_pb2 import Event

from imgcls_jax import (
    compare,
    comparison_text,
    losses,
    main,
    main_comparison,
    models,
    open_run,
    run,
    tensorboard,
)
from imgcls_jax.cli import imgcls
from imgcls_jax.data.formats.tfrecord import read_records
from imgcls_jax.evaluation.significance import p_value, summarise
from imgcls_jax.run_folder.checkpoints import Progress
from imgcls_jax.runtime import files
from imgcls_jax.workflows import comparison
from imgcls_jax.workflows.series import plan

pytestmark = pytest.mark.usefixtures("no_report")
LINEAR = partial(models.MLP, hidden=())


@given(st.integers(0, 999), st.integers(2, 8), st.integers(2, 8))
def test_the_statistics_are_scipys(seed, count, other_count):
    random = np.random.default_rng(seed)
    some, others = random.normal(0.8, 0.01, count), random.normal(0.79, 0.02, other_count)
    interval = stats.ttest_1samp(some, 0).confidence_interval()
    assert summarise(some)["interval"] == pytest.approx(np.clip(interval, 0, 1))
    test = stats.ttest_rel if count == other_count else partial(stats.ttest_ind, equal_var=False)
    chance = p_value(dict(enumerate(some)), dict(enumerate(others)))
    assert chance == pytest.approx(test(some, others).pvalue)


def test_one_seed_or_seeds_that_all_agree_prove_nothing():
    assert p_value({0: 0.9}, {0: 0.1, 1: 0.2}) is None
    assert p_value({0: 0.9, 1: 0.9}, {0: 0.8, 1: 0.8}) is None


@pytest.mark.slow
def test_variants_are_ranked_by_validation_alone(photos, tmp_path, capsys):
    out, experiment = tmp_path / "out", tiny_experiment(photos, model=LINEAR, epochs=3)
    variants = {"slow": {"learning_rate": 1e-9}, "fast": {}}
    main_comparison(experiment, variants, seeds=2, args=["--out", str(out), "--json"])
    best, other = json.loads(capsys.readouterr().out)["groups"]
    assert best["settings"] == {"comment": "fast", "learning_rate": 0.02}
    assert best["test_accuracy"]["values"] == [1, 1] and other["test_accuracy"]["mean"] < 0.9
    assert open_run(out / "slow_seed1").config["settings"]["seed"] == 1
    assert (out / "comparison.png").exists()

    shutil.rmtree(out / "fast_seed1")
    main_comparison(experiment, variants, seeds=2, args=["--out", str(out), "--resume"])
    for result in out.glob("fast*/result.json"):
        files.write_json(result, files.read_json(result) | {"test_accuracy": 0})
    shutil.copytree(out / "fast_seed0", out / "again")
    capsys.readouterr()
    imgcls(["compare", str(out), str(out / "slow_seed0")])
    text = capsys.readouterr().out
    assert "#1: fast, learning_rate=0.02" in text and "repeat a seed count once" in text
    before = list(out.iterdir())
    for other_plan in ([], ["--folds", "2"]):
        with pytest.raises(SystemExit):
            main(experiment, ["--out", str(out), "--resume", *other_plan])
    assert list(out.iterdir()) == before


def test_a_sweep_of_equal_settings_seldom_finds_a_winner():
    random, found = np.random.default_rng(0), 0

    def entry(seed):
        progress = Progress(best={"validation_accuracy": random.normal(0.8, 0.01)})
        return comparison.Entry(None, {"settings": {"seed": seed}}, progress, {}, {"validation": 0})

    for _ in range(200):
        groups = [[entry(seed) for seed in range(3)] for _ in range(8)]
        best = max(groups, key=lambda group: sum(comparison._validation(group).values()))
        found += any(comparison._p_value(best, group, len(groups)) < 0.05 for group in groups)
    assert found <= 0.05 * 200


def test_edited_code_is_not_taken_for_another_seed(photos, tmp_path):
    for seed, momentum in enumerate((0.9, 0.9, 0.5)):

        def optimizer(schedule, momentum=momentum):
            return optax.sgd(schedule, momentum)

        changes = {"model": LINEAR, "optimizer": optimizer, "seed": seed, "epochs": 1}
        run(tiny_experiment(photos, **changes), tmp_path / str(seed))
    groups = compare(tmp_path)["groups"]
    assert sorted(len(group["runs"]) for group in groups) == [1, 2]
    assert list(groups[0]["settings"]) == ["optimizer code"]


def test_edited_data_is_not_taken_for_another_seed(photos, tmp_path):
    experiment = tiny_experiment(photos, model=LINEAR, epochs=1, leave_out=str(tmp_path / "a.csv"))
    for seed, name in enumerate(("0_0", "0_0", "0_1")):
        write(tmp_path / "a.csv", f"id,reason\nred/{name}.png,blurred".encode())
        run(replace(experiment, seed=seed), tmp_path / str(seed))
    groups = compare(tmp_path)["groups"]
    assert sorted(len(group["runs"]) for group in groups) == [1, 2]
    assert list(groups[0]["settings"]) == ["images"]


@pytest.mark.parametrize(("chance", "verdict"), [(0.04, "more than"), (0.06, "within")])
def test_the_verdict_follows_the_p_value(chance, verdict):
    def group(rank, accuracy):
        figures = {"validation_accuracy": summarise([accuracy]), "test_accuracy": None}
        return {
            "test_set": 1,
            "rank": rank,
            "settings": {},
            "runs": [],
            "score": None,
            "p_value": chance,
        } | figures

    text = comparison_text({"groups": [group(1, 0.9), group(2, 0.8)], "cautions": []})
    assert f"10.00 points behind #1: {verdict} seed noise" in text


def test_a_variants_name_is_one_folder():
    assert list(plan(tiny_experiment(""), {"w/o flips": {}}, 1, None)) == ["w%2Fo flips_seed0"]


@pytest.mark.slow
def test_seeds_compile_the_step_once(photos, tmp_path, caplog, capsys):
    experiment = tiny_experiment(photos, model=partial(models.MLP, hidden=(11,)), epochs=1)
    with caplog.at_level(logging.DEBUG, "jax._src.compiler"):
        main(experiment, ["--seeds", "3", "--out", str(tmp_path / "out")])
    steps = [message for message in caplog.messages if "'jit__take_any_steps'" in message]
    assert sum("cache hit" in message for message in steps) == 2
    assert sum("CACHE MISS" in message for message in steps) == 1
    assert "95% interval" in capsys.readouterr().out


def test_the_range_test_turns_where_theory_says(tmp_path, capsys):
    # With one grey pixel and this loss, plain descent diverges above a rate of 2 / curvature.
    np.savez(tmp_path / "a.npz", x=np.arange(200.0).reshape(200, 1, 1) + 55, y=np.arange(200) > 9)

    def loss(logits, labels):
        return 50 * optax.l2_loss(logits, labels).sum(1)

    experiment = tiny_experiment(tmp_path / "a.npz", model=LINEAR, optimizer=optax.sgd, loss=loss)
    main(experiment, ["--range-test", "--json", "--out", str(tmp_path / "out")])
    result = json.loads(capsys.readouterr().out)
    limit = 2 / (50 * (1 + 0.6**2))
    assert limit < result["rates"][-1] < 5 * limit
    assert limit / 300 < result["suggested_rate"] < limit
    assert (tmp_path / "out/range_test.png").exists()


def test_a_callback_gets_each_epoch_and_tensorboard_reads_it(photos, tmp_path):
    experiment = tiny_experiment(photos, model=LINEAR, epochs=3)

    def on_epoch(folder, row):
        assert open_run(folder).history[-1] == row
        tensorboard.log_epoch(folder, row)

    finished = run(replace(experiment, on_epoch=on_epoch), tmp_path)
    logs = sorted(tmp_path.glob("tensorboard/*"))
    events = [Event.FromString(record) for path in logs for record in read_records(path)]
    logged = {(e.step, x.tag): x.simple_value for e in events for x in e.summary.value}
    wanted = {(row["epoch"], name): x for row in finished.history for name, x in row.items()}
    assert logged == pytest.approx(wanted, rel=1e-6)


@pytest.mark.parametrize(
    "changes",
    [{"batch_size": 64}, {"loss": partial(losses.cross_entropy, class_weights="balanced")}],
)
def test_folds_of_unequal_sizes_are_one_group(tmp_path, changes):
    data = write_photos(tmp_path / "data", each=11)
    experiment = tiny_experiment(data, model=LINEAR, epochs=1, **changes)
    main(experiment, ["--folds", "2", "--out", str(tmp_path / "out")])
    assert len({open_run(x).config["images"]["train"] for x in tmp_path.glob("out/seed*")}) == 2
    assert len(compare(tmp_path / "out")["groups"]) == 1


def test_a_run_from_a_notebook_cell_has_no_script(photos, tmp_path):
    experiment = tiny_experiment(photos, model=LINEAR, epochs=1)
    cell = {"main": main, "experiment": experiment, "out": str(tmp_path)}
    exec("main(experiment, ['--out', out])", cell)
    assert open_run(tmp_path).result and not (tmp_path / "script.py").exists()


def test_a_seed_may_come_from_numpy(photos):
    finished = run(tiny_experiment(photos, model=LINEAR, epochs=1, seed=np.int64(3)))
    assert finished.config["settings"]["seed"] == 3
