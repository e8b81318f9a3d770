import json
import shutil

import numpy as np
import pytest
from helpers import encode, noise, tiny_experiment, write, write_photos
from scipy import special

from imgcls_jax import ReadOptions, UserError, evaluate, predict, run
from imgcls_jax.cli import imgcls
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.data.pack import pack
from imgcls_jax.evaluation.outcome import Outcome, verdicts
from imgcls_jax.evaluation.score import score, size_mibit
from imgcls_jax.inference.batches import compute_logits


def test_the_score():
    assert size_mibit(32_768) == 1
    assert score(0.9, 32_768) == score(0.9, 10) == pytest.approx(95)
    assert score(0.8488, 10_428_778) == pytest.approx(42.6, abs=0.01)


@pytest.mark.parametrize("batch_size", [1, 5, 64])
def test_metrics_do_not_depend_on_batch_size(finished, batch_size):
    usual = evaluate(finished)
    logits = compute_logits(finished.classify, usual.dataset, batch_size)
    other = Outcome(usual.dataset, verdicts(logits, usual.dataset.labels))
    np.testing.assert_allclose(logits, usual.logits, atol=1e-4)
    assert (other.accuracy, other.by_class()) == (usual.accuracy, usual.by_class())


def test_metrics_by_hand(photos):
    dataset = load_dataset(photos).select(np.array([0, 1, 2, 20]))  # three blue and a green
    logits = np.array([[2.0, 0, 0], [0, 900, 0], [0, 1, 0], [0, 3, 1]])
    outcome = Outcome(dataset, verdicts(logits, dataset.labels))
    assert outcome.accuracy == 0.5
    assert outcome.loss == pytest.approx(
        -special.log_softmax(logits, 1)[range(4), [0, 0, 0, 1]].mean()
    )
    assert [tuple(row.values()) for row in outcome.by_class()] == [
        ("blue", 3, 1 / 3, 1),
        ("green", 1, 1, 1 / 3),
        ("red", 0, None, None),
    ]
    assert outcome.most_confused(5) == [(0, 1, 2)]


def test_other_data_never_includes_what_the_run_learned_from(finished, photos, tmp_path):
    moved = shutil.copytree(photos, tmp_path / "moved")
    pack(moved, tmp_path / "packed")
    own = evaluate(finished).summary()
    assert (
        evaluate(finished, moved).summary()
        == evaluate(finished, tmp_path / "packed").summary()
        == own
    )
    pack(moved, tmp_path / "as JPEG", schema="landmark")
    assert len(evaluate(finished, tmp_path / "as JPEG").dataset) == own["test_images"]
    write_photos(moved, each=2, seed=5)
    assert len(evaluate(finished, moved).dataset) == own["test_images"] + 6


def test_other_data_is_matched_by_class_name(finished, tmp_path):
    write_photos(tmp_path, each=3, colours={"red": (200, 40, 40)}, seed=1)
    assert evaluate(finished, tmp_path).accuracy == 1
    write_photos(tmp_path, each=1, colours={"pink": (200, 99, 99)}, seed=2)
    with pytest.raises(UserError, match="does not know: pink"):
        evaluate(finished, tmp_path)


def test_test_images_may_be_renamed_but_not_lost(finished, photos, tmp_path, monkeypatch):
    first = evaluate(finished).dataset.ids[0]
    copy = shutil.copytree(photos, tmp_path / "copy")
    monkeypatch.setitem(finished.config, "source", str(copy))
    renamed = (copy / first).rename((copy / first).with_name("renamed.png"))
    assert evaluate(finished).loss == pytest.approx(finished.result["test_loss"])
    renamed.unlink()
    with pytest.raises(UserError, match=first):
        evaluate(finished)


def test_predictions_are_the_evaluations(finished, photos):
    evaluation = evaluate(finished)
    paths = [photos / id for id in evaluation.dataset.ids]
    predictions = list(predict(finished, *paths, top_k=3))
    assert [prediction.id for prediction in predictions] == list(map(str, paths))
    assert [prediction.labels[0] for prediction in predictions] == [x.parent.name for x in paths]
    expected = -np.sort(-special.softmax(evaluation.logits, 1))
    np.testing.assert_allclose([x.confidences for x in predictions], expected, atol=1e-5)


def test_prediction_streams_any_size_and_reports_bad_files_last(finished, tmp_path):
    write(tmp_path / "0.jpg", b"broken")
    for number in range(1, 301):  # more than one batch
        write(tmp_path / f"{number}.png", encode(noise(5 + number % 9, 20)))
    found = []
    with pytest.raises(UserError, match=r"0\.jpg"):
        found.extend(predict(finished, tmp_path))
    assert len(found) == 300
    assert list(predict(finished, tmp_path, reading=ReadOptions(skip_bad=True))) == found


def test_of_other_data_with_a_test_split_only_that_is_scored(finished, tmp_path, capsys):
    write_photos(tmp_path / "train", each=3, seed=1)
    write_photos(tmp_path / "test", each=1, seed=2)
    imgcls(["evaluate", str(finished.folder), "--data", str(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out)["test_images"] == 3


def test_images_that_a_run_left_out_never_pass_for_its_test_images(photos, tmp_path, no_report):
    partial_run = run(tiny_experiment(photos, train_size=32, epochs=1), tmp_path / "run")
    moved = shutil.copytree(photos, tmp_path / "moved")
    assert evaluate(partial_run, moved).summary() == evaluate(partial_run).summary()
    shutil.copytree(photos, tmp_path / "split/train")
    write_photos(tmp_path / "split/test", each=1, seed=1)
    assert len(evaluate(partial_run, tmp_path / "split").dataset) == 3


def test_a_note_among_the_paths_holds_up_no_image(finished, photos, tmp_path):
    paths, found = [write(tmp_path / "notes.txt", b"from the garden"), photos / "red/0_0.png"], []
    with pytest.raises(UserError, match=r"notes\.txt: is no image"):
        found.extend(predict(finished, *paths))
    assert [prediction.labels for prediction in found] == [("red",)]
