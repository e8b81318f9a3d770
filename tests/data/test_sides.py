"""No image, copy or group is on both sides of a split, and a held-out set stays held out."""

from functools import partial

import numpy as np
import pytest
from helpers import COLOURS, encode, noise, tiny_experiment, write, write_photos, write_table
from PIL import Image

from imgcls_jax import ReadOptions, UserError, open_run, run, start_from
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.data.pack import pack
from imgcls_jax.data.splitting import split


def sides(data, reading=None, **options):
    splits = split(load_dataset(data, reading), **options)
    return {name: set(part.ids) for name, part in splits.parts.items()}


def assert_whole(found, group_of):
    groups = [set(map(group_of, ids)) for ids in found.values()]
    assert all(groups) and sum(map(len, groups)) == len(set.union(*groups))


def test_adding_or_removing_five_images_moves_at_most_five_others(tmp_path):
    before = sides(write_photos(tmp_path, each=100))
    write_photos(tmp_path, each=5, colours={"green": COLOURS["green"]}, seed=1)
    grown = sides(tmp_path)
    for path in [*tmp_path.glob("green/1_*"), *sorted(tmp_path.glob("*/0_5?.png"))[::6]]:
        path.unlink()
    for after in (grown, sides(tmp_path)):
        assert len(after["test"] - before["test"]) <= 5
        assert len(before["test"] & after["train"]) <= 5


def test_with_many_small_classes_each_is_tested_and_validation_is_spread(tmp_path):
    labels = np.repeat(np.arange(200), 5)
    np.savez(tmp_path / "data.npz", x=noise(1000, 4, 4), y=labels)
    splits = split(load_dataset(tmp_path / "data.npz"))
    assert sorted(splits.test.labels) == list(range(200))
    assert len(splits.validation) == 80 and 80 < splits.validation.labels.mean() < 120
    assert set(splits.train.labels) == set(range(200))


def test_a_jpeg_and_its_copies_with_other_tags_are_one_picture(tmp_path):
    exif = Image.Exif()
    exif[0x0131] = "an editor"
    for number in range(30):
        save = partial(encode, noise(16, 16, 3, seed=number), "JPEG")
        versions = [save(), save(comment=b"holiday"), save(exif=exif), save(progressive=True)]
        for version, content in enumerate([*versions, save() + b"a phone's trailer"]):
            write(tmp_path / f"{number % 2}/{number}-{version}.jpg", content)
    assert_whole(sides(tmp_path), lambda id: id.split("-")[0])


def test_roboflows_versions_of_a_photograph_stay_together_also_once_packed(tmp_path):
    for number in range(120):
        name = f"{'ab'[number // 3 % 2]}/p{number // 3}_jpg.rf.{number:032x}.png"
        write(tmp_path / "data/train" / name, encode(noise(8, 8, 3, seed=number)))
    pack(tmp_path / "data", tmp_path / "packed")
    for data in ("data", "packed"):
        assert_whole(sides(tmp_path / data), lambda id: id.split(".rf.")[0])
    assert sides(tmp_path / "data") == sides(tmp_path / "packed")


@pytest.fixture
def patients(tmp_path):
    """Three images of each patient, who may have several diagnoses."""
    paths = sorted(write_photos(tmp_path, each=30).glob("*/*.png"))
    of = {f"{x.parent.name}/{x.name}": f"P{number % 40}" for number, x in enumerate(paths)}
    rows = [(id, id.split("/")[0], patient) for id, patient in of.items()]
    return write_table(tmp_path / "labels.csv", ("path", "label", "patient"), *rows), of


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"fold": (0, 3)}, {"fold": (2, 3)}])
def test_a_group_is_on_one_side_of_every_split_and_fold(patients, options):
    table, patient_of = patients
    found = sides(table, ReadOptions(group_key="patient"), **options)
    assert_whole(found, patient_of.get)
    assert all({id.split("/")[0] for id in found[x]} == set(COLOURS) for x in ("train", "test"))


def test_a_mistyped_group_key_is_no_licence_to_split_groups(patients):
    with pytest.raises(UserError, match=r"no column called patent.*path, label, patient"):
        load_dataset(patients[0], ReadOptions(group_key="patent"))


def with_column(folder, name, held, other):
    ids = sorted(f"{x.parent.name}/{x.name}" for x in write_photos(folder).glob("*/*.png"))
    rows = [(id, id.split("/")[0], other if i % 6 else held) for i, id in enumerate(ids)]
    return write_table(folder / "labels.csv", ("path", "label", name), *rows), set(ids[::6])


@pytest.mark.parametrize(
    "column",
    [
        ("set", "test", "train"),
        ("Usage", "PublicTest", "Training"),
        ("which", "TEST", "TRAIN"),
        ("data set", "valid", "train"),
        ("is_valid", "True", "False"),
        ("is_train", 0, 1),
    ],
)
def test_a_split_column_is_known_by_its_values(tmp_path, column):
    table, held = with_column(tmp_path, *column)
    assert sides(table)["test"] == held
    assert sides(table, ReadOptions(split_key="none"))["test"] != held


@pytest.mark.parametrize("column", [("split", 2, 0), ("set", "B", "A"), ("fold", 1, 0)])
def test_a_split_column_that_is_not_understood_stops_the_run(tmp_path, column):
    table, _ = with_column(tmp_path, *column)
    with pytest.raises(UserError, match=f"column {column[0]} looks like a split"):
        load_dataset(table)
    assert len(load_dataset(table, ReadOptions(split_key="none"))) == 60


@pytest.mark.parametrize("options", [{}, {"validation": 0}, {"fold": (1, 3)}])
def test_a_lone_val_folder_is_the_test_set_under_every_setting(tmp_path, options):
    write_photos(tmp_path / "train")
    write_photos(tmp_path / "val", each=4, seed=1)
    found = sides(tmp_path, **options)
    assert len(found["test"]) == 12 and all(id.startswith("val/") for id in found["test"])
    assert len(found["train"] | found["validation"]) == 60


@pytest.mark.parametrize("where", ["images", ".", "meta"])
def test_lists_beside_the_images_give_the_split(tmp_path, where):
    ids = sorted(f"{x.parent.name}/{x.name}" for x in write_photos(tmp_path / "images").glob("*/*"))
    held = set(ids[::6])
    for name, listed in (("test", held), ("train", set(ids) - held)):
        write(tmp_path / where / f"{name}.txt", "\n".join(x[:-4] for x in listed).encode())
    assert sides(tmp_path / "images")["test"] == held


def test_a_list_that_cannot_be_followed_is_named(tmp_path):
    write_photos(tmp_path)
    write(tmp_path / "train_test_split.txt", "".join(f"{i} {i % 2}\n" for i in range(60)).encode())
    with pytest.raises(UserError, match=r"train_test_split\.txt gives a split"):
        load_dataset(tmp_path)


def test_a_training_copy_of_one_of_the_datas_own_test_images_is_left_out(tmp_path, capsys):
    write_photos(tmp_path / "train", each=5)
    write(tmp_path / "test/red/copy.png", (tmp_path / "train/red/0_0.png").read_bytes())
    found = sides(tmp_path)
    assert len(found["train"] | found["validation"]) == 14
    assert "train/red/0_0.png" not in found["train"] | found["validation"]
    assert "Leaving out 1 image" in capsys.readouterr().err


@pytest.mark.parametrize("way", ["start_from", "teacher", "learns_from"])
def test_a_run_is_not_validated_on_what_its_parent_trained_on(
    finished, photos, tmp_path, no_report, way
):
    def taught(variables, images):
        open_run(finished.folder).logits(noise(1, 8, 8, 3))
        return variables

    changes = {
        "start_from": {"initialise": partial(start_from, run=finished.folder)},
        "teacher": {"initialise": taught},
        "learns_from": {"learns_from": (str(finished.folder),)},
    }
    child = run(tiny_experiment(photos, seed=1, epochs=1, **changes[way]), tmp_path)
    assert set(child.record["validation"]) == set(finished.record["validation"])


@pytest.mark.slow
def test_with_no_such_image_it_goes_on_without_validation(photos, tmp_path, no_report, capsys):
    parent = run(tiny_experiment(photos, validation=0, epochs=1), tmp_path / "parent")
    start = partial(start_from, run=parent.folder)
    child = run(tiny_experiment(photos, initialise=start, epochs=1), tmp_path / "child")
    assert not child.record["validation"]
    assert "Going on without validation" in capsys.readouterr().err


def test_a_parent_that_trained_on_the_test_images_is_refused(finished, tmp_path):
    write_photos(tmp_path / "train", seed=1)
    write_photos(tmp_path / "test")
    experiment = tiny_experiment(tmp_path, initialise=partial(start_from, run=finished.folder))
    with pytest.raises(UserError, match="trained or validated on 48 of this data's test images"):
        experiment.load_splits()
