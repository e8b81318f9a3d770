import csv
import io
import shutil

import numpy as np
import pytest
from helpers import (
    CLASSES,
    PICTURES,
    encode,
    python,
    tiny_experiment,
    write,
    write_pictures,
    write_table,
)

from imgcls_jax import ReadOptions, UserError, predict, run, submission

ORDER = [5, 0, 7, 2, 1, 3, 4, 6]  # of the ids in the sample. Picture n + 25 has the id n.


def train(folder, labels):
    write_pictures(folder / "data", "train/{n}.png", range(24))
    write_table(
        folder / "data/train.csv", ("id", "label"), *((n, labels[n % 3]) for n in range(24))
    )
    return run(tiny_experiment(folder / "data", epochs=10), folder / "run")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("three"), CLASSES)


@pytest.fixture
def contest(trained, tmp_path):
    shutil.copytree(trained.config["source"], tmp_path, dirs_exist_ok=True)
    for n in ORDER:
        write(tmp_path / f"test/{n}.png", encode(PICTURES[n + 25]))
    return tmp_path


def sample(folder, header, *cells, id="{}"):
    rows = ((id.format(n), *cells) for n in ORDER)
    return write_table(folder / "sample_submission.csv", header, *rows)


def one_by_one(trained, folder, top_k=1):
    return list(predict(trained, *(folder / f"test/{n}.png" for n in ORDER), top_k=top_k))


def test_labels_in_the_samples_order_from_the_command(trained, contest):
    path = sample(contest, ("Id", "Category"), "cat", id="{:03}")
    done = python("-m", "imgcls_jax", "predict", trained.folder, path)
    labels = [x.labels[0] for x in one_by_one(trained, contest)]
    assert len(set(labels)) == 3
    expected = [["Id", "Category"], *([f"{n:03}", x] for n, x in zip(ORDER, labels, strict=True))]
    assert list(csv.reader(io.StringIO(done.stdout))) == expected
    path = path.rename(contest / "template.csv")
    given = python("-m", "imgcls_jax", "predict", trained.folder, contest, "--submission", path)
    assert given.stdout == done.stdout


@pytest.mark.parametrize("header", [("fox", "cat", "dog"), ("prob_Fox", "prob_Cat", "prob_Dog")])
def test_a_probability_for_each_class_goes_by_the_columns_name(trained, contest, header):
    rows = submission(trained, sample(contest, ("id", *header), 0.33, 0.33, 0.33))
    for row, x in zip(rows[1:], one_by_one(trained, contest, 3), strict=True):
        expected = [x.confidences[x.labels.index(name)] for name in ("fox", "cat", "dog")]
        assert list(map(float, row[1:])) == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_two_classes_give_the_probability_of_1_or_the_label_as_the_sample_has_it(contest):
    two = train(contest / "two", (0, 1, 1))
    both = one_by_one(two, contest, 2)
    test = contest / "test"
    rows = submission(two, sample(contest, ("id", "has_cactus"), 0.5), test)[1:]
    expected = [x.confidences[x.labels.index("1")] for x in both]
    assert [float(row[1]) for row in rows] == pytest.approx(expected, abs=1e-6)
    zeros = sample(contest, ("id", "has_cactus"), 0)
    assert submission(two, zeros, test, probabilities=True)[1:] == rows
    rows = submission(two, zeros, test)[1:]
    assert [row[1] for row in rows] == [x.labels[0] for x in both]


@pytest.mark.parametrize("form", ["paths", "pixels", "array", "archive"])
def test_ids_that_a_test_table_explains_or_that_count_rows(trained, contest, form):
    expected = [x.labels[0] for x in one_by_one(trained, contest)]
    pictures, images, id = PICTURES[25:33], None, "{}"
    if form == "paths":
        rows = ((f"T{n}", f"./test/{n}.png") for n in range(8))
        write_table(contest / "test.csv", ("ImageId", "img_path"), *rows)
        id = "T{}"
    elif form == "pixels":
        write_table(
            contest / "test.csv", [f"pixel{x}" for x in range(192)], *pictures.reshape(8, -1)
        )
    elif form == "array":
        np.save(images := contest / "x_test.npy", pictures)
    else:
        images = shutil.make_archive(contest.with_name(f"{contest.name}-all"), "zip", contest)
    path = sample(contest, ("ImageId", "Label"), "", id=id)
    if form in ("pixels", "array"):  # counted from 1
        write_table(path, ("ImageId", "Label"), *((n + 1, 0) for n in ORDER))
    assert [row[1] for row in submission(trained, path, images)[1:]] == expected


@pytest.mark.parametrize("images", [None, ""])
def test_an_id_without_an_image_is_an_error_though_training_has_one(trained, contest, images):
    (contest / "test/7.png").unlink()
    with pytest.raises(UserError, match=r"1 of the sample's 8 ids.*\n  7: has no image"):
        submission(
            trained, sample(contest, ("id", "label"), "cat"), images if images is None else contest
        )


def test_a_damaged_image_or_another_set_of_classes_gives_no_submission(trained, contest):
    with pytest.raises(UserError, match="columns are id, cat, dog, owl"):
        submission(trained, sample(contest, ("id", "cat", "dog", "owl"), 0, 0, 0))
    write(contest / "test/7.png", b"cut")
    with pytest.raises(UserError, match=r"7\.png: is not a readable image"):
        submission(trained, sample(contest, ("id", "label"), "cat"))


def test_packed_test_images_are_used_and_training_images_never(trained, contest):
    expected = [x.labels[0] for x in one_by_one(trained, contest)]
    path = write_table(contest / "submission.csv", ("label", "code"), *((0, n) for n in ORDER))
    packed = shutil.make_archive(contest / "elsewhere", "zip", contest, "test")
    shutil.rmtree(contest / "test")
    with pytest.raises(UserError, match="Found no images"):
        submission(trained, path)
    shutil.move(packed, contest / "test.zip")
    assert submission(trained, path)[1:] == [
        [x, str(n)] for x, n in zip(expected, ORDER, strict=True)
    ]


def test_image_key_chooses_among_the_test_tables_columns(trained, contest):
    write_pictures(contest, "crops/{n}.png", ORDER)
    rows = ((n, f"test/{n}.png", f"crops/{n}.png") for n in ORDER)
    write_table(contest / "test.csv", ("id", "image", "crop"), *rows)
    table = sample(contest, ("id", "label"), "cat")
    _, *filled = submission(trained, table, reading=ReadOptions(image_key="crop"))
    assert filled == [[str(n), CLASSES[n % 3]] for n in ORDER]
    with pytest.raises(UserError, match=r"column called corp of test\.csv"):
        submission(trained, table, reading=ReadOptions(image_key="corp"))


def test_the_test_table_may_lack_the_runs_image_key(trained, contest, monkeypatch):
    monkeypatch.setitem(trained.config["settings"]["reading"], "image_key", "only_in_training")
    write_table(contest / "test.csv", ("id", "image"), *((n, f"test/{n}.png") for n in ORDER))
    _, *filled = submission(trained, sample(contest, ("id", "label"), "cat"))
    assert filled == [[str(n), CLASSES[(n + 25) % 3]] for n in ORDER]
