"""A run folder may come from a stranger, and the package harms nothing that it did not make."""

import json
import os
import shutil
from functools import reduce
from pathlib import Path

import jax
import pytest
from helpers import tiny_experiment, write, write_photos
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from imgcls_jax import UserError, compare, evaluate, export, open_run, run
from imgcls_jax.cli import imgcls
from imgcls_jax.data.formats import preparing
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.data.pack import pack
from imgcls_jax.run_folder.reading import FORMAT_VERSION
from imgcls_jax.runtime import files


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "run")


def edit(path, keys, value):
    content = json.loads(path.read_text())
    *above, last = keys.split(".")
    reduce(dict.get, above, content)[last] = value
    path.write_text(json.dumps(content))


def test_strings_in_the_shape_delete_nothing(copy, tmp_path):
    precious = write(tmp_path / "ax1x1/thesis.txt", b"years of work")
    edit(copy / "config.json", "preprocessing.image_shape", [str(tmp_path / "a"), "1", "1"])
    with pytest.raises(UserError, match=r"config\.json is damaged.*image_shape"):
        evaluate(open_run(copy))
    assert precious.read_bytes() == b"years of work"


@pytest.mark.parametrize(
    ("file", "keys", "value", "message"),
    [
        ("config.json", "class_names", ["blue", "green"], "names 2 classes.*3 outputs"),
        ("config.json", "class_names", ["blue", "red", "red"], "a class twice"),
        ("config.json", "preprocessing.image_shape", [9, 9, 3], "does not take"),
        ("config.json", "preprocessing.image_shape", [10**6, 8, 3], "image_shape"),
        ("config.json", "graph.sha256", "0" * 64, r"graph\.stablehlo is damaged"),
        ("split.json", "test_labels", [-1] * 12, "test_labels"),
        ("split.json", "train", [], "trained on other images"),
    ],
)
def test_files_that_do_not_fit_each_other_are_named(copy, file, keys, value, message):
    edit(copy / file, keys, value)
    with pytest.raises(UserError, match=message):
        evaluate(open_run(copy))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), value=st.sampled_from([None, -1, 1e30, "../x", [], ["a"], {}, {"a": 1}]))
def test_any_value_anywhere_is_harmless_or_named(finished, copy, data, value):
    def keys(content):
        for key, inner in content.items():
            yield key
            yield from (f"{key}.{x}" for x in keys(inner)) if isinstance(inner, dict) else ()

    name = data.draw(st.sampled_from(["config.json", "config.json", "split.json", "result.json"]))
    original = (finished.folder / name).read_text()
    edit(copy / name, data.draw(st.sampled_from(list(keys(json.loads(original))))), value)
    try:
        assert compare(copy)["groups"] and open_run(copy).reading_with(None)
    except UserError as error:
        assert str(copy) in str(error)
    finally:
        (copy / name).write_text(original)


def test_a_stored_name_is_never_downloaded(copy, monkeypatch):
    monkeypatch.setattr(preparing, "prepare_published", None)
    edit(copy / "config.json", "source", "cifar100")
    with pytest.raises(UserError, match="--data cifar100"):
        evaluate(open_run(copy))


@pytest.mark.parametrize("name", ["log.txt", "figures", "checkpoints", files.LOCK])
def test_a_resume_writes_through_no_link(copy, photos, tmp_path, name):
    (copy / name).rename(tmp_path / "elsewhere")
    (copy / name).symlink_to(tmp_path / "elsewhere")
    with pytest.raises(UserError, match="is a link"):
        run(tiny_experiment(photos), copy, resume=True)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_run_opens_when_jax_refuses_its_wrapper(version, monkeypatch):
    monkeypatch.setattr(jax.export, "deserialize", None)
    stored = open_run(Path(__file__).with_name(f"format_{version}"))
    assert evaluate(stored).accuracy == stored.result["test_accuracy"]


def test_a_checkpoint_is_on_the_disk_before_an_older_one_goes(
    photos, tmp_path, monkeypatch, no_report
):
    flushed, removed, fsync, remove = set(), [], os.fsync, files.remove_whole

    def flushing(file):
        flushed.add(os.fstat(file).st_ino)
        fsync(file)

    def removing(folder):
        needed = [*folder.parent.glob("[0-9]*/**/*"), folder.parent, *tmp_path.glob("*.json")]
        removed.append({path.stat().st_ino for path in needed} <= flushed)
        remove(folder)

    monkeypatch.setattr(os, "fsync", flushing)
    monkeypatch.setattr(files, "remove_whole", removing)
    run(tiny_experiment(photos), tmp_path)
    assert removed and all(removed)


def test_inspect_overwrites_only_its_own_pictures_which_become_no_class(tmp_path):
    data = write_photos(tmp_path / "data", each=2)
    mine = write(tmp_path / "mine/samples.png", b"my own")
    with pytest.raises(SystemExit, match="2"):
        imgcls(["inspect", str(data), "--out", str(mine.parent)])
    assert mine.read_bytes() == b"my own"
    for _ in range(2):
        imgcls(["inspect", str(data), "--out", str(data / "figures")])
    assert load_dataset(data).class_names == ("blue", "green", "red")


@pytest.mark.parametrize("command", ["pack", "export"])
def test_an_empty_folder_is_filled_and_not_replaced(finished, photos, tmp_path, command):
    (out := tmp_path / "private").mkdir(0o700)
    before = out.stat()
    pack(photos, out) if command == "pack" else export(finished, out)
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert [*out.iterdir()] and not [*out.glob(".*")]
