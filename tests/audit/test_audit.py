"""Faults are planted, and must be found."""

import csv
import io
import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from helpers import COLOURS, encode, noise, tiny_experiment, write, write_photos
from PIL import Image

from imgcls_jax import UserError, main, models, open_run, run
from imgcls_jax.audit import duplicates
from imgcls_jax.audit.findings import to_leave_out
from imgcls_jax.cli import imgcls
from imgcls_jax.data.loading import load_dataset


def scene(seed, size=(64, 48)):
    return Image.fromarray(noise(7, 7, 3, seed=seed)).resize(size, Image.Resampling.BICUBIC)


def audit(capsys, *args):
    capsys.readouterr()
    imgcls(["audit", *map(str, args), "--json"])
    return json.loads(capsys.readouterr().out)


def test_copies_of_real_images_are_found_and_look_alikes_are_not():
    images = load_dataset("fashion_mnist_sample").images()

    def copy(index):
        size = (56, 40, 28)[index % 3]
        resized = Image.fromarray(images[index, ..., 0]).resize((size, size))
        recompressed = Image.open(io.BytesIO(encode(resized, "JPEG", quality=70)))
        return np.asarray(recompressed.resize((28, 28)))[..., None]

    both = np.concatenate([images, [copy(index) for index in range(100)]])
    pairs = duplicates.near_pairs(duplicates.signatures(both))
    planted = pairs[:, 1] == pairs[:, 0] + len(images)
    assert planted.sum() >= 95
    assert planted.mean() >= 0.95


def test_the_search_finds_what_trying_every_pair_does():
    random = np.random.default_rng(0)
    points = random.normal(size=(1500, 99))
    points = np.concatenate([points, points[:300] + random.normal(size=(300, 99)) / 8])
    points = (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)
    expected = np.argwhere(np.triu(points @ points.T, 1) > 0.9)
    assert sorted(duplicates.near_pairs(points).tolist()) == expected.tolist()


@pytest.fixture
def messy(tmp_path):
    root = tmp_path / "messy"
    for seed in range(40):
        folder = ("train/a", "train/b", "test/a", "train/b")[seed % 4]
        write(root / folder / f"{seed}.png", encode(scene(seed)))
    write(root / "train/a/=same.bmp", encode(scene(0), "BMP"))
    write(root / "train/a/small.jpg", encode(scene(4).resize((40, 30)), "JPEG", quality=60))
    write(root / "train/a/conflict.jpg", encode(scene(1), "JPEG"))
    write(root / "train/a/leak é.jpg", encode(scene(2, (128, 96)), "JPEG"))
    write(root / "train/a/black.png", encode(np.zeros((9, 9, 3), np.uint8)))
    write(root / "train/a/dim.png", encode(noise(9, 9, 3) // 64))
    write(root / "train/a/broken.jpg", b"not an image")
    write(root / "train/stray.png", encode(scene(98)))
    write(root / "train/rare/1.png", encode(scene(99)))
    return root


def test_each_kind_of_fault_is_found_and_can_be_left_out(messy, tmp_path, capsys):
    before = {path: path.stat().st_mtime_ns for path in messy.rglob("*")}
    faults = audit(capsys, messy, "--out", out := tmp_path / "audit")
    assert before == {path: path.stat().st_mtime_ns for path in messy.rglob("*")}
    kinds = ("exact", "labels_conflict", "leaks_test")
    assert {
        tuple(image["id"] for image in group["images"]): [kind for kind in kinds if group[kind]]
        for group in faults["duplicates"]
    } == {
        ("train/a/0.png", "train/a/=same.bmp"): ["exact"],
        ("train/a/4.png", "train/a/small.jpg"): [],
        ("train/a/conflict.jpg", "train/b/1.png"): ["labels_conflict"],
        ("test/a/2.png", "train/a/leak é.jpg"): ["leaks_test"],
    }
    blank = {image["id"]: image["constant"] for image in faults["blank"]}
    assert blank == {"train/a/black.png": True, "train/a/dim.png": False}
    assert [problem["id"] for problem in faults["unreadable"]] == ["train/a/broken.jpg"]
    assert faults["scarce_classes"] == ["rare"]
    drawn = {"duplicates", "labels_conflict", "leaks_test", "blank", "classes"}
    assert {path.stem for path in out.glob("*.png")} == drawn

    # As a spreadsheet in Europe saves it, with a test image added.
    rows = list(csv.reader((out / "leave_out.csv").read_text("utf-8-sig").splitlines()))
    edited = "".join(f"{id};{why}\r\n" for id, why in [*rows, ("test/a/6.png", "hard")])
    listed = write(tmp_path / "edited.csv", edited.encode("utf-8-sig"))
    splits = tiny_experiment(messy, leave_out=str(listed), validation=0).load_splits()
    gone = set(load_dataset(messy).ids) - {id for x in splits.parts.values() for id in x.ids}
    names = ("=same.bmp", "small.jpg", "conflict.jpg", "leak é.jpg", "black.png", "dim.png")
    assert gone == {"train/b/1.png", "train/stray.png", *(f"train/a/{name}" for name in names)}
    with pytest.raises(UserError, match="none of the images to leave out"):
        tiny_experiment("fashion_mnist_sample", leave_out=str(listed)).load_splits()
    with pytest.raises(SystemExit):  # the list may have been edited
        audit(capsys, messy, "--out", out)


def test_leaks_into_a_drawn_test_set_are_those_that_a_run_would_have(tmp_path, capsys):
    for seed in range(30):
        for number, format in enumerate(("PNG", "JPEG")):
            path = tmp_path / f"data/{seed % 2}/{seed}.{number}.{format}"
            write(path, encode(scene(seed), format))
    audit(capsys, tmp_path / "data", "--out", tmp_path / "audit")
    experiment = tiny_experiment(tmp_path / "data")
    cleaned = replace(experiment, leave_out=str(tmp_path / "audit/leave_out.csv")).load_splits()
    whole = experiment.load_splits()
    assert [*cleaned.test.ids, *cleaned.validation.ids] == [*whole.test.ids, *whole.validation.ids]
    train, test = ([id.split(".")[0] for id in x.ids] for x in (cleaned.train, cleaned.test))
    assert len({*train}) == len(train) > 10 and not {*train} & {*test}


def test_another_colour_or_a_repeated_row_costs_no_image(tmp_path, capsys):
    rows = []
    for seed in range(10):
        for channel in (0, 2):
            pixels = (
                np.asarray(scene(seed).convert("L"))[..., None] * np.eye(3, dtype="u1")[channel]
            )
            write(tmp_path / f"{seed}_{channel}.png", encode(pixels))
            rows += [f"{seed}_{channel}.png,{channel}\n"] * 2
    labels = write(tmp_path / "labels.csv", "".join(rows).encode())
    faults = audit(capsys, labels, "--out", tmp_path / "audit")
    assert all(group["exact"] for group in faults["duplicates"])
    assert (tmp_path / "audit/leave_out.csv").read_text("utf-8-sig") == "id,reason\n"


def test_a_single_unlabelled_image_can_be_audited(tmp_path, capsys):
    faults = audit(capsys, write(tmp_path / "one.png", encode(noise(1, 1))))
    assert faults["images"] == len(faults["blank"]) == 1


@pytest.mark.slow
def test_folds_expose_wrong_labels_and_strangers(tmp_path, capsys, no_report):
    data = write_photos(tmp_path / "data/train").parent
    write_photos(data / "test", each=2, seed=1)
    (data / "train/red/0_3.png").rename(data / "train/blue/really red.png")
    write_photos(data / "train", each=1, colours={"green": np.mean([*COLOURS.values()], 0)}, seed=2)
    experiment = tiny_experiment(data, model=partial(models.MLP, hidden=()), learning_rate=0.005)
    main(experiment, ["--folds", "3", "--out", str(tmp_path / "folds")])
    held = [open_run(run).config["images"]["validation"] for run in tmp_path.glob("folds/*fold*")]
    assert sorted(held) == [20, 20, 21]
    faults = audit(capsys, data, "--run", tmp_path / "folds")
    assert faults["images_judged"] == 61
    first = faults["suspect_labels"][0]
    assert (first["id"], first["predicted"]) == ("train/blue/really red.png", "red")
    assert faults["strangers"][0]["id"] == "train/green/2_0.png"
    assert audit(capsys, data, "--run", tmp_path / "folds/seed0_fold1")["images_judged"] == 20


def test_only_confident_suspects_are_listed_to_leave_out():
    nothing = ("unreadable", "blank", "unlabelled", "duplicates", "training_images_by_class")
    suspects = [
        {"id": id, "split": "train", "predicted": "cat", "confident": id == "sure"}
        for id in ("sure", "unsure")
    ]
    faults = dict.fromkeys(nothing, ()) | {"suspect_labels": suspects}
    assert to_leave_out(faults) == {"sure": "looks like cat"}


def test_held_out_probabilities_use_the_runs_tta(photos, tmp_path, no_report):
    experiment = tiny_experiment(photos, tta="flip", epochs=1)
    finished, images = run(experiment, tmp_path), experiment.load_splits().validation.images()
    logits = (finished.logits(images) + finished.logits(images[:, :, ::-1])) / 2
    kept = np.load(tmp_path / "held_out.npz")["probabilities"]
    np.testing.assert_allclose(kept, np.exp(logits) / np.exp(logits).sum(1)[:, None], atol=1e-5)


def test_of_copies_in_training_and_validation_the_training_one_is_listed(tmp_path, capsys):
    for number in range(30):
        side = ("train", "val", "test")[number % 3]
        write(tmp_path / f"{side}/{'ab'[number % 2]}/{number}.png", encode(scene(number)))
    write(tmp_path / "val/a/copy.jpg", encode(scene(0), "JPEG", quality=80))
    assert to_leave_out(audit(capsys, tmp_path)) == {"train/a/0.png": "copy of val/a/copy.jpg"}
