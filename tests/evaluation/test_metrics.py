"""The metrics of a test set, against scikit-learn and SciPy."""

import importlib
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import noise, tiny_experiment
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import calibration
from sklearn import metrics as reference
from sklearn.utils.class_weight import compute_sample_weight

from imgcls_jax import UserError, evaluate, losses, metrics, models, open_run, run, samplers
from imgcls_jax.evaluation.outcome import Outcome, verdicts
from imgcls_jax.evaluation.significance import summarise
from imgcls_jax.inference import batches
from imgcls_jax.reports.tables import baseline_note, result_text
from imgcls_jax.training.trainer import make_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def expected_metrics(logits, labels):
    probabilities, predictions = special.softmax(logits.astype(float), 1), logits.argmax(1)
    confidences, is_right = probabilities.max(1), predictions == labels
    accuracies, means = calibration.calibration_curve(
        is_right, confidences, n_bins=15, pos_label=1, strategy="uniform"
    )
    sizes = np.histogram(-confidences, -np.linspace(1, 0, 16))[0][::-1]  # a bin has its upper end
    scores = special.log_softmax(logits.astype(float), 1)
    aucs = [reference.roc_auc_score(labels == c, scores[:, c]) for c in np.unique(labels)]
    return {
        "balanced_accuracy": reference.balanced_accuracy_score(labels, predictions),
        "macro_f1": reference.f1_score(labels, predictions, average="macro"),
        "auc": np.mean(aucs),
        "ece": np.average(np.abs(accuracies - means), weights=sizes[sizes > 0]),
    }


@given(st.integers(2, 8), st.booleans(), st.booleans(), st.integers(0, 999))
def test_against_scikit_learn(classes, has_ties, lacks_a_class, seed):
    random = np.random.default_rng(seed)
    labels = np.r_[0, 1, random.integers(0, max(2, classes - lacks_a_class), 40)]
    logits = random.normal(size=(42, classes)) + np.eye(classes)[labels]
    logits = logits.round()[random.integers(0, 9, 42)] if has_ties else logits
    for name, value in expected_metrics(logits, labels).items():
        assert getattr(metrics, name)(logits, labels) == pytest.approx(value), name
    if classes > 2:  # scikit-learn gives a tie to the last class, so the classes are reversed
        options = {"k": 2, "labels": range(classes)}
        expected = reference.top_k_accuracy_score(classes - 1 - labels, logits[:, ::-1], **options)
        assert metrics.top_k_accuracy(logits, labels, 2) == pytest.approx(expected)
    if not has_ties and len(set(labels)) == classes:
        scores = special.softmax(logits, 1)
        auc = reference.roc_auc_score(
            labels, scores if classes > 2 else scores[:, 1], multi_class="ovr"
        )
        assert metrics.auc(logits, labels) == pytest.approx(auc)


class Labelled(list):
    labels = property(np.array)


@pytest.mark.parametrize(("right", "count"), [(0, 1), (1, 1), (7, 7), (3, 20), (9000, 10_000)])
def test_the_interval_is_wilsons(right, count):
    labels = Labelled([0] * right + [1] * (count - right))
    outcome = Outcome(labels, verdicts(np.tile([1.0, 0], (count, 1)), labels.labels))
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert outcome.accuracy_interval == pytest.approx(list(expected))
    assert 0 <= outcome.accuracy_interval[0] < outcome.accuracy_interval[1] <= 1


def test_an_interval_over_seeds_stays_possible():
    assert summarise([0.5, 0.99])["interval"] == [0, 1]


@pytest.mark.parametrize("is_large", [False, True])
def test_a_stored_run_gets_them_from_evaluate(tmp_path, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(importlib.import_module(evaluate.__module__), "MOST_LOGITS_KEPT", 0)
        monkeypatch.setattr(batches, "LOGITS_PER_PIECE", 1)
    stored = shutil.copytree(Path(__file__).parents[1] / "run_folder/format_1", tmp_path / "run")
    evaluation = evaluate(open_run(stored), tta="flip")
    logits, labels = evaluation.logits, evaluation.dataset.labels
    expected = expected_metrics(logits, labels)
    expected["top5_accuracy"] = reference.top_k_accuracy_score(labels, logits, k=5)
    assert {x: evaluation.summary()[f"test_{x}"] for x in expected} == pytest.approx(expected)
    assert "AUC" not in result_text(open_run(stored).result)


def test_the_report_says_when_a_model_only_names_the_largest_class(tmp_path):
    labels = np.array([0] * 45 + [1] * 5)
    arrays = {"x_train": noise(50, 2, 2, 1) // 32, "x_test": noise(50, 2, 2, 1, seed=1) // 32}
    np.savez(tmp_path / "a.npz", **arrays, y_train=labels, y_test=labels, class_names=["<b>", "c"])
    model = partial(models.MLP, hidden=())
    result = run(tiny_experiment(tmp_path / "a.npz", model=model), tmp_path / "run").result
    assert (result["test_accuracy"], result["test_balanced_accuracy"]) == (0.9, 0.5)
    assert "test_top5_accuracy" not in result
    page = (tmp_path / "run/report.html").read_text()
    assert "no better than always predicting the largest class, &#39;&lt;b&gt;" in page
    assert 'alt="Reliability diagram"' in page
    assert "not clearly better" in baseline_note(result | {"test_accuracy": 0.92})
    assert not baseline_note(result | {"test_accuracy": 1, "test_accuracy_interval": [0.93, 1]})


def test_balanced_class_weights_are_scikit_learns_and_never_balance_twice():
    labels, images = np.array([0] * 9 + [1] * 2 + [3]), noise(12, 2, 2, 1)
    loss, pair = (
        partial(losses.cross_entropy, class_weights="balanced"),
        (np.zeros((12, 4)), np.eye(4)[labels]),
    )
    trainer = make_trainer(tiny_experiment("", loss=loss), images, labels, 4)
    expected = compute_sample_weight("balanced", labels)
    np.testing.assert_allclose(trainer.loss(*pair) / np.log(4), expected, rtol=1e-5)
    trainer = make_trainer(
        tiny_experiment("", loss=loss, sampler=samplers.balanced), images, labels, 4
    )
    np.testing.assert_allclose(trainer.loss(*pair), np.log(4), rtol=1e-5)
    with pytest.raises(UserError, match="can count them for you"):
        loss(*pair)
