"""The TFRecord reader and writer."""

import gzip
import struct

import numpy as np
import pytest
from helpers import encode, noise, write, write_photos
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from imgcls_jax import ReadOptions, UserError
from imgcls_jax.data import decode
from imgcls_jax.data.formats import records, tfrecord
from imgcls_jax.data.formats.tfrecord import Damage, frame, read_records
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.data.pack import pack
from imgcls_jax.data.source import Problem
from imgcls_jax.data.splitting import split

IMAGE = noise(4, 6, 3)
PNG = encode(IMAGE)
some_records = st.lists(st.binary(max_size=40), min_size=1, max_size=5)


def example(features):
    message = records.example_class()()
    for key, values in features.items():
        values = values if isinstance(values, list) else [values]
        kind = {bytes: "bytes_list", int: "int64_list", float: "float_list"}[type(values[0])]
        getattr(message.features.feature[key], kind).value.extend(values)
    return message.SerializeToString()


def write_examples(path, *examples):
    return write(path, b"".join(frame(example(features)) for features in examples))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "file"
    return lambda content: list(read_records(write(path, content)))


def test_framing_is_tensorflows():
    # What tf.io.TFRecordWriter writes for this record.
    assert frame(b"imgcls").hex() == "06000000000000007369d537696d67636c7398dfbe00"


@given(some_records, st.booleans())
def test_records_come_back(read, contents, compress):
    framed = b"".join(map(frame, contents))
    assert read(gzip.compress(framed) if compress else framed) == contents


@given(some_records, st.integers(0), st.integers(1, 255))
def test_any_changed_byte_is_reported_and_no_wrong_record_is_given(read, contents, place, change):
    framed = bytearray(b"".join(map(frame, contents)))
    framed[place % len(framed)] ^= change
    found = read(framed)
    assert sum(isinstance(record, Damage) for record in found) == 1
    assert all(x == y or isinstance(x, Damage) for x, y in zip(found, contents, strict=False))


@given(some_records, st.integers(0), st.booleans())
def test_a_cut_inside_a_record_is_reported(read, contents, place, compress):
    framed = b"".join(map(frame, contents))
    whole = gzip.compress(framed) if compress else framed
    cut = whole[: 1 + place % (len(whole) - 1)]
    *good, last = read(cut)
    assert good == contents[: len(good)]
    assert isinstance(last, Damage) or cut == b"".join(map(frame, [*good, last]))


feature_values = st.one_of(
    st.lists(st.sampled_from([PNG, PNG[:30], b"", b"\xff\xd8", b"abc"]), min_size=1, max_size=2),
    st.lists(st.integers(-3, 3) | st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=3),
    st.lists(st.floats(width=32), min_size=1, max_size=3),
)
feature_keys = st.sampled_from(["label", "height", "width", "depth", "id", "image/class/text"])


@given(feature_values, st.dictionaries(feature_keys, feature_values), st.binary(max_size=4))
def test_any_record_is_an_image_or_a_problem(image, others, garbage):
    both = [example({"image": PNG}), example({"image": image} | others) + garbage]
    first, second = decode.decode_all(
        records.parse_all(both, "f", "train", ReadOptions()), (4, 6, 3)
    )
    assert first.pixels == IMAGE.tobytes()
    assert isinstance(second, Problem) or len(second.pixels) == IMAGE.size


def test_a_huge_length_is_refused_unread(read):
    length = struct.pack("<Q", 2**60)
    (damage,) = read(length + tfrecord._checksum(length))
    assert "limit of 256 MiB" in damage.reason


def test_a_plain_file_that_starts_like_gzip(read):
    assert read(frame(bytes(0x088B1F))) == [bytes(0x088B1F)]


@pytest.mark.parametrize(
    ("features", "reading"),
    [
        ({"image": PNG}, {}),
        ({"image/encoded": PNG, "image/height": 4, "image/width": 6}, {}),
        ({"image_raw": IMAGE.tobytes(), "height": 4, "width": 6, "depth": 3}, {}),
        ({"image": IMAGE.ravel().tolist(), "height": 4, "width": 6}, {}),
        ({"image": (IMAGE.ravel() / 255).tolist(), "height": 4, "width": 6}, {}),
        ({"pic": IMAGE.tobytes()}, {"image_key": "pic", "raw_shape": (4, 6, 3)}),
    ],
)
def test_encoded_and_raw_pixels(tmp_path, features, reading):
    dataset = load_dataset(write_examples(tmp_path / "no-suffix", features), ReadOptions(**reading))
    np.testing.assert_array_equal(dataset.images(), IMAGE[None])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([{"landmark_id": 1000}, {"landmark_id": 7}, {"landmark_id": -2}], ["1000", "7", "-2"]),
        ([{"label": "개".encode()}, {"label": b"cat"}], ["개", "cat"]),
        ([{"label": [0, 1]}, {"label": [1.0, 0.0]}], ["1", "0"]),
        (
            [{"label": n, "image/class/text": x} for n, x in enumerate([b"a", b"b", b"b"], 1)],
            ["a", "b (2)", "b (3)"],
        ),
    ],
)
def test_labels_stay_the_users_own(tmp_path, labels, expected):
    for number, label in enumerate(labels):
        write_examples(tmp_path / f"{number}.tfrecord", {"image_raw": PNG} | label)
    for data in (tmp_path, f"{tmp_path}/*.tfrecord"):
        dataset = load_dataset(data)
        assert [dataset.class_names[label] for label in dataset.labels] == expected


def test_an_unknown_schema_lists_its_keys(tmp_path):
    path = write_examples(tmp_path / "a.tfrecord", {"pic": PNG, "kind": 1})
    with pytest.raises(UserError, match=r"keys are kind, pic.*--image-key"):
        load_dataset(path)
    with pytest.raises(UserError, match=r"kind, pic.*--label-key"):
        split(load_dataset(path, ReadOptions(image_key="pic")))


def test_damage_is_named_by_file_and_record(tmp_path):
    good = frame(example({"image": PNG, "label": 0}))
    write(tmp_path / "a.tfrecord", good + good[:-1] + b"?" + good)
    write(tmp_path / "b.tfrecord", good + good[:-9])
    write(tmp_path / "c.tfrecord", b"")
    dataset = load_dataset(tmp_path)
    assert len(dataset) == 3
    assert [problem[:2] for problem in dataset.problems] == [
        ("a.tfrecord#1", "has a bad CRC"),
        ("b.tfrecord#1", "is cut off"),
        ("c.tfrecord#0", "is an empty file"),
    ]


@pytest.mark.parametrize("compress", [False, True])
def test_packing_keeps_pixels_labels_and_splits(tmp_path, compress):
    write_photos(tmp_path / "in/train", each=3)
    write_photos(tmp_path / "in/test", each=1, seed=1)
    result = pack(tmp_path / "in", tmp_path / "out", records_per_file=4, compress=compress)
    assert result == {"records": {"test": 3, "train": 9}, "files": 4, "skipped": 0}
    before, after = load_dataset(tmp_path / "in"), load_dataset(tmp_path / "out")
    np.testing.assert_array_equal(before.images(), after.images())
    for column in ("class_names", "labels", "ids", "splits", "digests"):
        np.testing.assert_array_equal(getattr(before, column), getattr(after, column))


def test_a_test_file_of_withheld_labels_is_set_aside(tmp_path):
    images = [{"image": encode(noise(4, 4, seed=n)), "label": n % 2} for n in range(20)]
    write_examples(tmp_path / "trainset.tfrecord", *images)
    write_examples(tmp_path / "testset.tfrecord", {"image": PNG, "label": -1})
    test = split(load_dataset(tmp_path)).test
    assert (len(test), test.class_names) == (4, ("0", "1"))


def test_the_landmark_schema(tmp_path):
    jpeg = encode(IMAGE, "JPEG")
    write(tmp_path / "in/40/a.jpg", jpeg)
    write(tmp_path / "in/9/b.png", PNG)
    pack(tmp_path / "in", tmp_path / "out", schema="landmark")
    parse = records.example_class().FromString
    a, b = (parse(x).features.feature for x in read_records(tmp_path / "out/train-00000.tfrecord"))
    assert a["image_raw"].bytes_list.value == [jpeg]
    assert b["image_raw"].bytes_list.value[0].startswith(b"\xff\xd8")
    assert (a["landmark_id"].int64_list.value, a["id"].bytes_list.value) == ([40], [b"40/a.jpg"])


def test_packing_writes_all_or_nothing_and_never_overwrites(tmp_path):
    write(write_photos(tmp_path / "in", each=1) / "red/bad.png", b"")
    with pytest.raises(UserError, match=r"red/bad\.png"):
        pack(tmp_path / "in", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    with pytest.raises(UserError, match="already exists"):
        pack(tmp_path / "in", tmp_path / "in")


def test_a_phones_jpeg_with_a_second_picture_is_packed_as_it_is(tmp_path):
    content = encode(IMAGE, "MPO", save_all=True, append_images=[Image.new("L", (2, 2))])
    pack(write(tmp_path / "in/a/1.jpg", content).parents[1], tmp_path / "out")
    assert content in (tmp_path / "out/train-00000.tfrecord").read_bytes()
