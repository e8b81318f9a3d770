"""The examples of docs/new-ideas.md, each through a whole run."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import accelerator_route, python, stop_at, without_times

from imgcls_jax import UserError, compare, evaluate, export, main, open_run, run

pytestmark = pytest.mark.usefixtures("no_report")
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU repeats its bits")

PAGE = Path(__file__).parents[2] / "docs/new-ideas.md"
IDEAS = [
    "sparse",
    "consistency",
    "distillation",
    "adaptive",
    "sam",
    "schedule_free",
    "balanced",
    "halved",
    "by_f1",
]
SMALL = "epochs=3, batch_size=8, learning_rate=0.01, precision='float32'"


@pytest.fixture(scope="module")
def code(photos, tmp_path_factory):
    text = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S))
    text = text.replace("fashion_mnist_sample", str(photos)).replace("epochs=5", SMALL)
    return text.replace("runs/teacher", str(tmp_path_factory.mktemp("teacher")))


@pytest.fixture(scope="module")
def page(code):
    exec(code, names := {"__name__": __name__})
    return names


@pytest.fixture(scope="module")
def trained(page, tmp_path_factory):
    runs = {}

    def train(idea):
        return runs.get(idea) or runs.setdefault(
            idea, run(page[idea], tmp_path_factory.mktemp(idea))
        )

    return train


def column(finished, name):
    return np.array([row[name] for row in finished.history])


@on_cpu
@pytest.mark.parametrize("idea", IDEAS)
@pytest.mark.slow
def test_it_learns_and_resumes_exactly(page, trained, idea, tmp_path, monkeypatch):
    unbroken = trained(idea)
    stop_at(8, page[idea], tmp_path, monkeypatch)
    resumed = run(page[idea], tmp_path, resume=True)
    np.testing.assert_equal(resumed.variables, unbroken.variables)
    assert without_times(resumed.history) == without_times(unbroken.history)
    assert evaluate(open_run(tmp_path)).accuracy == unbroken.result["test_accuracy"] == 1


@on_cpu
@pytest.mark.slow
def test_accumulating_on_four_devices_gives_the_same(code, trained, tmp_path):
    """On the accelerator's route too, so that all three meet each idea in one process."""
    script = re.sub(r'run\(base, out=(".*?")\)', r"open_run(\1)", code)
    script += f"""
from imgcls_jax.reports import page
page.write_report = lambda *_: None
for idea in {IDEAS}:
    run(replace(globals()[idea], accumulate=2), "{tmp_path}/" + idea)
"""
    expected = {idea: column(trained(idea), "train_loss") for idea in IDEAS}
    changes = {"JAX_NUM_CPU_DEVICES": "4", "IMGCLS_ROUTE": "accelerator"}
    done = python("-c", script, env=os.environ | changes)
    assert done.returncode == 0, done.stderr
    for idea, losses in expected.items():
        found = column(open_run(tmp_path / idea), "train_loss")
        np.testing.assert_allclose(found, losses, rtol=0.02, atol=1e-4, err_msg=idea)


@pytest.mark.parametrize("idea", ["sparse", "consistency", "distillation", "adaptive"])
def test_it_trains_in_bfloat16(page, idea, tmp_path):
    with accelerator_route():
        finished = run(replace(page[idea], precision="bfloat16"), tmp_path)
    assert finished.result["test_accuracy"] == 1


def test_named_terms_are_logged_and_add_up_to_the_loss(trained):
    finished = trained("consistency")
    terms = [column(finished, f"train_{x}") for x in ("classification", "consistency", "decay")]
    np.testing.assert_allclose(sum(terms), column(finished, "train_loss"), rtol=1e-5)
    assert "train_sparsity" in (trained("sparse").folder / "metrics.csv").read_text()


def test_what_only_training_uses_is_not_counted_or_exported(trained, tmp_path):
    for idea, hidden in (("consistency", 64), ("adaptive", 128), ("distillation", 128)):
        export(finished := trained(idea), tmp_path / idea)
        weights = safetensors.numpy.load_file(tmp_path / idea / "weights.safetensors")
        count = (192 + 1) * hidden + (hidden + 1) * 3
        assert finished.result["parameters"] == sum(x.size for x in weights.values()) == count
        model = jax.export.deserialize(
            bytearray((tmp_path / idea / "model.jaxexport").read_bytes())
        )
        images = evaluate(finished).dataset.images()
        np.testing.assert_allclose(model.call(weights, images), finished.logits(images), atol=1e-4)


def test_a_student_of_another_seed_validates_on_what_its_teacher_never_saw(page, tmp_path):
    student = run(replace(page["distillation"], seed=1, epochs=1), tmp_path)
    assert set(student.record["validation"]) == set(page["teacher"].record["validation"])


@pytest.mark.slow
def test_a_resume_notices_an_edit_to_each_part(page, tmp_path, monkeypatch):
    def drifting_faster(forward, batch, context):
        losses, logits, extra = page["self_adaptive"](forward, batch, context)
        return losses, logits, 2 * extra - context.extra

    def same_name(function, like):
        function.__name__ = like.__name__
        return function

    parts = {"sampler": page["random_half"], "validation_metrics": {"worst": page["worst_recall"]}}
    experiment = replace(page["adaptive"], **parts)
    stop_at(4, experiment, tmp_path, monkeypatch)

    def later(random, labels, epoch):
        chosen = page["random_half"](random, labels, epoch)
        return chosen[::-1] if epoch > 1 else chosen

    edits = {
        "training step": {"objective": same_name(drifting_faster, experiment.objective)},
        "sampler": {"sampler": same_name(later, experiment.sampler)},
        "validation metrics": {
            "validation_metrics": {"worst": same_name(lambda *_: 0, page["worst_recall"])}
        },
    }
    for part, changes in edits.items():
        with pytest.raises(UserError, match=f"code of the {part} has changed"):
            run(replace(experiment, **changes), tmp_path, resume=True)
    renamed = lambda *arguments: page["self_adaptive"](*arguments)  # noqa: E731
    assert len(run(replace(experiment, objective=renamed), tmp_path, resume=True).history) == 3


@pytest.mark.slow
def test_a_subclass_has_flags_that_are_used_recorded_and_compared(page, trained, tmp_path):
    experiment = page["with_flags"]
    for name, flags in (("usual", []), ("colder", ["--temperature", "1"])):
        main(experiment, ["--out", str(tmp_path / name), *flags])
    usual, colder = (open_run(tmp_path / name) for name in ("usual", "colder"))
    expected = column(trained("distillation"), "train_loss")
    np.testing.assert_allclose(column(usual, "train_loss"), expected, rtol=1e-4)
    assert column(colder, "train_loss")[0] < expected[0] / 4
    assert json.loads((colder.folder / "config.json").read_text())["settings"]["temperature"] == 1
    assert sorted(x["settings"]["temperature"] for x in compare(tmp_path)["groups"]) == [1, 4]
    with pytest.raises(UserError, match=r"temperature was 1\.0 and is now 4"):
        run(experiment, colder.folder, resume=True)
