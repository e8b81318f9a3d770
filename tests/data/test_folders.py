"""Folders of images, and the decoded copy that every source goes through."""

import hashlib
import os
import unicodedata

import numpy as np
import pytest
from helpers import encode, noise, start_python, write, write_photos

from imgcls_jax import UserError
from imgcls_jax.data import cache
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.data.splitting import split
from imgcls_jax.runtime import files


def named_labels(dataset):
    return {
        id: dataset.class_names[label]
        for id, label in zip(dataset.ids, dataset.labels, strict=True)
    }


def test_odd_names_and_clutter(tmp_path, capsys):
    korean = unicodedata.normalize("NFD", "고양이 사진")
    for seed, name in enumerate([f"{korean}/a b.JPG", "10/png.jpg", "2/deep/er.PNG", "2/bare"]):
        write(tmp_path / name, encode(noise(4, 4, 3, seed=seed)))
    clutter = ".DS_Store 2/._er.PNG __MACOSX/2/x.png .ipynb_checkpoints/x.png 2/Thumbs.db 2/a.txt"
    for name in [
        *clutter.split(),
        "LICENSE",
        "notes/README.md",
        "10/desktop.ini",
        "2/x.AAE",
        "2/x.MOV",
    ]:
        write(tmp_path / name, b"not an image")
    (tmp_path / "2" / "loop").symlink_to(tmp_path)
    dataset = load_dataset(tmp_path)
    assert dataset.class_names == ("2", "10", "고양이 사진")
    assert named_labels(dataset) == {
        "고양이 사진/a b.JPG": "고양이 사진",
        "10/png.jpg": "10",
        "2/deep/er.PNG": "2",
        "2/bare": "2",
    }
    assert not dataset.problems
    assert "Not using the 1 video in" in capsys.readouterr().err


def test_splits_are_matched_by_class_name(tmp_path):
    write_photos(tmp_path / "Train", each=3)
    write_photos(tmp_path / "val", each=2, colours={"red": (200, 40, 40)}, seed=1)
    write_photos(tmp_path / "test", each=1, colours={"green": (40, 200, 40)}, seed=2)
    splits = split(load_dataset(tmp_path))
    assert splits.validation.class_names == ("blue", "green", "red")
    assert splits.validation.labels.tolist() == [2, 2]
    assert splits.test.labels.tolist() == [1]
    assert len(splits.train) == 9


@pytest.mark.parametrize(
    ("folders", "classes", "splits"),
    [
        ("bus license train", "bus license train", "train"),
        ("training_set/a training_set/b test_set/a", "a b", "test train"),
        ("seg_train/seg_train/a seg_test/seg_test/b", "a b", "test train"),
        ("train/train train/bus dev/bus", "bus train", "train validation"),
        ("car/day train/day", "", "train"),  # ambiguous, so unlabelled
    ],
)
def test_classes_are_told_from_splits(tmp_path, folders, classes, splits):
    write_photos(tmp_path, each=1, colours=dict.fromkeys(folders.split(), (99, 99, 99)))
    dataset = load_dataset(tmp_path)
    assert (" ".join(dataset.class_names), set(dataset.splits)) == (classes, set(splits.split()))
    assert len(dataset) == len(folders.split())


def test_an_unlabelled_test_folder_is_set_aside_aloud(tmp_path, capsys):
    write_photos(tmp_path / "train", each=10)
    write(tmp_path / "test" / "1.png", encode(noise(8, 8, 3)))
    assert len(split(load_dataset(tmp_path)).test) == 6
    assert "Not using the 1 test images" in capsys.readouterr().err


def test_all_bad_files_are_listed_at_once_and_skipped_only_on_request(tmp_path):
    write_photos(tmp_path, each=10)
    write(tmp_path / "red/cut.png", encode(noise(8, 8, 3))[:80])
    write(tmp_path / "blue/phone.heic", b"unknown format")
    write(tmp_path / "stray.png", encode(noise(8, 8, 3)))
    (tmp_path / "green/link.png").symlink_to("gone")
    with pytest.raises(UserError, match="4 bad inputs") as error:
        split(load_dataset(tmp_path))
    for name in ("red/cut.png", "blue/phone.heic", "stray.png", "green/link.png", "--skip-bad"):
        assert name in str(error.value)
    splits = split(load_dataset(tmp_path), skip_bad=True)
    assert len(splits.train.problems) == 4
    assert len(splits.train) + len(splits.validation) + len(splits.test) == 30


def test_one_class_and_unknown_classes_are_refused(tmp_path):
    write_photos(tmp_path / "train", each=5, colours={"red": (200, 40, 40)})
    with pytest.raises(UserError, match="only the class red"):
        split(load_dataset(tmp_path))
    write_photos(tmp_path / "train", each=5)
    write_photos(tmp_path / "test", each=1, colours={"pink": (200, 40, 40)}, seed=1)
    with pytest.raises(UserError, match="does not know: pink"):
        split(load_dataset(tmp_path))


@pytest.mark.parametrize(("name", "message"), [("", "no image"), ("typo", "Nothing is at")])
def test_nothing_there(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path / name)


def test_the_decoded_copy_is_reused_but_never_stale(tmp_path, monkeypatch):
    path = write(tmp_path / "a/1.bmp", encode(noise(4, 4, 3), "BMP"))
    load_dataset(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "decode_all", None)
        patch.setattr(cache, "first_shapes", None)
        assert len(load_dataset(tmp_path)) == len(load_dataset(tmp_path, size=(4, 4, 3))) == 1
    before = path.stat()
    write(path, encode(noise(4, 4, 3, seed=1), "BMP"))  # the same size, and the old time put back
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(load_dataset(tmp_path).images()[0], noise(4, 4, 3, seed=1))


def test_an_interrupted_or_damaged_copy_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("IMGCLS_DATA", str(tmp_path / "data"))
    folder, decode_all = write_photos(tmp_path / "photos", each=2), cache.decode_all

    def interrupted(*args):
        yield next(decode_all(*args))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "decode_all", interrupted)
        load_dataset(folder)
    assert not list(files.data_folder().rglob("pixels.u8"))
    whole = load_dataset(folder).images()
    next(files.data_folder().rglob("pixels.u8")).write_bytes(b"cut")
    np.testing.assert_array_equal(load_dataset(folder).images(), whole)


def test_processes_share_one_decoded_copy_and_clear_what_a_killed_one_left(tmp_path):
    photos = write_photos(tmp_path / "photos", each=200)
    pixels = load_dataset(photos).pixels.path
    expected = hashlib.sha256(pixels.read_bytes()).hexdigest()
    left = pixels.parent.rename(
        pixels.parent.with_name(f"{files.DRAFT}{files.this_machine()}-killed")
    )
    script = (
        "import hashlib, sys; from imgcls_jax.data.loading import load_dataset; "
        "print(hashlib.sha256(load_dataset(sys.argv[1]).images()).hexdigest())"
    )
    processes = [start_python("-c", script, photos) for _ in range(3)]
    assert [process.communicate()[0].strip() for process in processes] == [expected] * 3
    assert not left.exists()


@pytest.mark.parametrize(("last", "shape"), [((4, 4, 3), (4, 4, 3)), ((4, 5), (64, 64, 1))])
def test_the_last_image_has_its_say_in_the_shape(tmp_path, last, shape):
    for number in range(150):
        write(tmp_path / f"a/{number}.png", encode(noise(4, 4, seed=number)))
    write(tmp_path / "b/0.png", encode(noise(*last)))
    assert [load_dataset(tmp_path).image_shape for _ in range(2)] == [shape] * 2
