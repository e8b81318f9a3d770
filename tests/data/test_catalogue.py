"""Downloads, originals and prepared folders, with small stand-ins served on loopback."""

import gzip
import io
import json
import socket
import struct
import sys
import tarfile
import threading
import time
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import tensorflow_datasets as tfds
from helpers import encode, noise, write

from imgcls_jax import UserError
from imgcls_jax.data.formats import download, preparing, records, tfrecord
from imgcls_jax.data.formats.published import PUBLISHED, content_sha256
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.runtime import files

LABELS = np.array([3, 0, 9, 3, 1], np.uint8)
PAGE = b"\n<!DOCTYPE html><title>Sign in</title>"


def pretend(name, monkeypatch, base="http://127.0.0.1:1"):
    """Make five images the published content. Returns them, and the publisher's files."""
    real = PUBLISHED[name]
    images = noise(5, *real.image_shape)
    arrays = {"train": (images[:3], LABELS[:3]), "test": (images[3:], LABELS[3:])}
    names = [url.rpartition("/")[2] for url in real.urls]
    urls = tuple(f"{base}/{name}" for name in names)
    stand_in = replace(real, urls=urls, content_sha256=content_sha256(arrays))
    monkeypatch.setitem(PUBLISHED, name, stand_in)
    contents = [cifar_archive(name, arrays)] if "cifar" in name else idx_files(arrays)
    return images, dict(zip(names, contents, strict=True))


def idx_files(arrays):
    def idx(array):
        return (
            struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
        )

    return [gzip.compress(idx(x)) for images, y in arrays.values() for x in (images[..., 0], y)]


def cifar_archive(name, arrays):
    file = io.BytesIO()
    members = (
        ["train.bin", "test.bin"] if name == "cifar100" else ["data_batch_1.bin", "test_batch.bin"]
    )
    coarse = b"\x13" if name == "cifar100" else b""
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        for member, (images, labels) in zip(members, arrays.values(), strict=True):
            pairs = zip(images, labels, strict=True)
            content = b"".join(
                coarse + bytes([y]) + x.transpose(2, 0, 1).tobytes() for x, y in pairs
            )
            info = tarfile.TarInfo(f"folder/{member}")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


@pytest.fixture(autouse=True)
def empty_data_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("IMGCLS_DATA", str(tmp_path / "ours"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "users"))
    monkeypatch.setattr(download, "PAUSES", (0, 0))


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, fault = self.path.lstrip("/"), served.faults.pop(0) if served.faults else None
            wanted = self.headers["Range"] if served.has_ranges else None
            start = int(wanted.removeprefix("bytes=").rstrip("-")) if wanted else 0
            content = PAGE if fault == "page" else served.files[name][start:]
            if fault == "slow redirect":
                time.sleep(0.4)
                return self.answer(302, b"", Location=self.path)
            if isinstance(fault, int) or not content:
                return self.answer(fault or 416, b"")
            sent = content[: len(content) * 9 // 10] if fault in ("cut", "stall") else content
            served.sent[name] += len(sent)
            self.answer(206 if start and fault != "page" else 200, sent, len(content))
            if fault == "stall":
                self.rfile.read(1)  # until the client gives up
            return None

        def answer(self, status, content, length=0, **headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": length}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.faults, served.has_ranges, served.sent = [], True, Counter()
        served.url = f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


@pytest.mark.parametrize(
    ("name", "first"),
    [("mnist", "3"), ("fashion_mnist", "Dress"), ("cifar10", "cat"), ("cifar100", "bear")],
)
def test_download_prepare_and_read(name, first, server, monkeypatch, capsys):
    images, server.files = pretend(name, monkeypatch, server.url)
    dataset = load_dataset(name)
    np.testing.assert_array_equal(dataset.images(), images)
    assert dataset.class_names[dataset.labels[0]] == first
    assert dataset.splits.tolist() == ["train"] * 3 + ["test"] * 2
    assert capsys.readouterr().out == ""
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize(
    "faults", [["slow redirect"] * 3, [503], ["cut"], ["stall"], ["cut", 429, "cut", 502]], ids=str
)
def test_a_download_outlasts_a_poor_connection(server, monkeypatch, tmp_path, faults, has_ranges):
    monkeypatch.setattr(download, "PAUSES", (0,) * 4)
    monkeypatch.setattr(download, "SECONDS_TO_CONNECT", 1)
    monkeypatch.setattr(download, "SECONDS_OF_SILENCE", 1)
    content = noise(2_000_000).tobytes()
    server.files, server.faults, server.has_ranges = {"a": content}, [*faults], has_ranges
    download.download(f"{server.url}/a", tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == content
    assert server.sent["a"] < 1.1 * len(content) or not has_ranges


def test_a_later_try_goes_on_where_one_gave_up(server, tmp_path):
    content = noise(2_000_000).tobytes()
    server.files, server.faults = {"a": content}, ["cut", 503, 503, "page"]
    for cause in ("HTTP 503", "web page"):
        with pytest.raises(download.DownloadError, match=cause):
            download.download(f"{server.url}/a", tmp_path / "a")
    download.download(f"{server.url}/a", tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == content and server.sent["a"] < 1.1 * len(content)
    (tmp_path / "a").rename(tmp_path / "a.part")  # as if killed just before its last step
    download.download(f"{server.url}/a", tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == content


def test_finished_files_are_kept_until_the_set_is_prepared(server, monkeypatch):
    images, server.files = pretend("mnist", monkeypatch, server.url)
    server.faults = [None, None, 404]
    with pytest.raises(UserError, match=r"t10k-images.*HTTP 404"):
        load_dataset("mnist")
    np.testing.assert_array_equal(load_dataset("mnist").images(), images)
    assert server.sent == {name: len(content) for name, content in server.files.items()}
    assert not list(files.data_folder().rglob("*.gz"))


def test_a_wrong_download_is_not_kept(server, monkeypatch):
    images, right = pretend("cifar10", monkeypatch, server.url)
    server.files = {name: content[:-50] for name, content in right.items()}
    with pytest.raises(UserError, match="damaged"):
        load_dataset("cifar10")
    server.files = right
    np.testing.assert_array_equal(load_dataset("cifar10").images(), images)


def test_a_web_page_in_place_of_the_data_is_named(server, monkeypatch):
    _, server.files = pretend("cifar10", monkeypatch, server.url)
    server.faults = ["page"]
    with pytest.raises(UserError, match=r"a web page came from 127\.0\.0\.1"):
        load_dataset("cifar10")
    write(preparing.originals_folder("cifar10") / "cifar-10-binary.tar.gz", PAGE)
    with pytest.raises(UserError, match=r"binary\.tar\.gz is a web page"):
        load_dataset("cifar10")


@pytest.mark.parametrize("listens", [False, True], ids=["refused", "silent"])
def test_with_no_network_it_says_what_to_do(listens, monkeypatch):
    monkeypatch.setattr(download, "SECONDS_OF_SILENCE", 0.3)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        pretend("cifar10", monkeypatch, f"http://127.0.0.1:{port.getsockname()[1]}")
        with pytest.raises(UserError) as error:
            load_dataset("cifar10")
    folder = files.data_folder() / "originals/cifar10"
    for fact in (PUBLISHED["cifar10"].urls[0], str(folder), "--data fashion_mnist_sample"):
        assert fact in str(error.value)


def test_originals_are_judged_by_content(monkeypatch):
    images, published = pretend("mnist", monkeypatch)

    def place(change):
        for name, content in published.items():
            recompressed = gzip.compress(change(gzip.decompress(content)), compresslevel=1)
            write(preparing.originals_folder("mnist") / name, recompressed)

    place(lambda content: content[:-1] + b"\7")
    with pytest.raises(UserError, match="other images than the published"):
        load_dataset("mnist")
    place(lambda content: content)
    np.testing.assert_array_equal(load_dataset("mnist").images(), images)


def test_a_damaged_prepared_set_is_named(server, monkeypatch):
    _, server.files = pretend("mnist", monkeypatch, server.url)
    load_dataset("mnist")
    path = next(files.data_folder().rglob("*train.array_record*"))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UserError, match=r"cannot read .*published/mnist"):
        load_dataset("mnist")


def prepare_as_user(folder, dtype=np.uint8, held_out="test"):
    """What tfds leaves after preparing a set as TFRecord, with TensorFlow."""
    images = noise(3, 4, 4, 3)
    image_feature = tfds.features.Image(
        shape=(None, None, 1 if dtype == np.float32 else 3), dtype=dtype
    )
    features = tfds.features.FeaturesDict(
        {"photo": image_feature, "kind": tfds.features.ClassLabel(names=["ant", "bee"])}
    )
    for split, labels in (("train", [1, 0, 1]), (held_out, [-1])):
        messages = [records.example_class()() for _ in labels]
        for message, image, label in zip(messages, images, labels, strict=False):
            message.features.feature["photo"].bytes_list.value.append(encode(image))
            message.features.feature["kind"].int64_list.value.append(label)
        content = b"".join(tfrecord.frame(message.SerializeToString()) for message in messages)
        write(folder / f"insects-{split}.tfrecord-00000-of-00001", content)
    features.save_config(str(folder))
    info = {
        "name": "insects",
        "version": "1.0.0",
        "fileFormat": "tfrecord",
        "supervisedKeys": {"input": "photo", "output": "kind"},
        "splits": [{"name": "train", "shardLengths": [3]}, {"name": held_out, "shardLengths": [1]}],
    }
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return images


def test_a_set_that_the_user_has_prepared_opens_and_is_left_alone(tmp_path):
    folder = tmp_path / "users/insects/1.0.0"
    images = prepare_as_user(folder)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "users").rglob("*")}
    for data in ("insects", "insects:1.0.0", folder):
        dataset = load_dataset(data)
        np.testing.assert_array_equal(dataset.images()[:3], images)
        assert (dataset.class_names, dataset.labels.tolist()) == (("ant", "bee"), [1, 0, 1, -1])
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "users").rglob("*")}
    next(folder.glob("*-test.*")).unlink()
    assert [problem.reason for problem in load_dataset("insects").problems] == ["no such file"]


def test_less_usual_prepared_sets(tmp_path):
    prepare_as_user(tmp_path / "val", held_out="val")
    assert load_dataset(tmp_path / "val").splits[-1] == "validation"
    prepare_as_user(tmp_path / "depth", dtype=np.float32)
    with pytest.raises(UserError, match="Image of integers"):
        load_dataset(tmp_path / "depth")
    write(tmp_path / "users/insects/1.0.0/features.json", b"{")
    write(tmp_path / "users/insects/1.0.0/dataset_info.json", b"{")
    with pytest.raises(UserError, match="tfds cannot open insects"):
        load_dataset("insects")


@pytest.mark.parametrize(
    ("name", "message"), [("beans", r"\[catalogue\]"), ("cifar11", "Did you mean cifar10")]
)
def test_other_names(name, message, monkeypatch):
    monkeypatch.setattr(preparing, "find_spec", lambda module: None)
    with pytest.raises(UserError, match=message):
        load_dataset(name)
