"""Downloads as people get them. Each must give the images, labels and splits that were written."""

import hashlib
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import CLASSES, PICTURES, encode, write, write_pictures, write_table

from imgcls_jax import ReadOptions, UserError
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.runtime import outputs

TRAIN, TEST, ALL = range(24), range(24, 36), range(36)


def label(n):
    return CLASSES[n % 3]


def check(dataset, train=ALL, test=(), pictures=PICTURES):
    """Whatever their order, each picture is there once, with its label and on its side."""
    numbers = {picture.tobytes(): n for n, picture in enumerate(pictures)}
    rows = zip(dataset.images(), dataset.labels, dataset.splits, strict=True)
    found = [(numbers[x.tobytes()], dataset.class_names[y], side) for x, y, side in rows]
    assert sorted(found) == [
        (n, label(n), "test" if n in test else "train") for n in (*train, *test)
    ]
    assert not dataset.problems


def lines(path, texts):
    return write(path, "\n".join(texts).encode())


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("train_images/p{n}.png", "p{n}"),
        ("train/train/{n}.png", "{n}"),
        ("train/{n:05}.png", "{n}"),  # a spreadsheet has dropped the zeros
        ("train/{n}.png", "{n}.0"),
        ("images/P{n}.PNG", "p{n}.png"),
        ("images_00{part}/images/p{n}.png", "p{n}.png"),
        ("upload/1/p{n}.png", "/data/upload/1/p{n}.png"),
        ("images/p{n}.png", r"C:\Users\me\Pictures\p{n}.jpg"),
        ("p{n}.png", "https://example.org/photos/p{n}.png"),
    ],
)
@pytest.mark.parametrize("given", ["", "train.csv"])
def test_a_contest(tmp_path, file, name, given):
    write_pictures(tmp_path, file, TRAIN)
    for n in TEST:  # under the names of training images
        write(tmp_path / f"test/{n - 24}.png", encode(PICTURES[n]))
    write_table(
        tmp_path / "train.csv", ("id", "label"), *((name.format(n=n), label(n)) for n in TRAIN)
    )
    write_table(
        tmp_path / "sample_submission.csv", ("id", "label"), *((n, label(n + 1)) for n in range(12))
    )
    check(load_dataset(tmp_path / given), TRAIN)


def test_a_sample_submission_is_never_read_as_labels(tmp_path):
    write_pictures(tmp_path, "test/{n}.png")
    rows = ((n, label(n)) for n in ALL)
    sample = write_table(tmp_path / "sampleSubmission.csv", ("id", "label"), *rows)
    assert not load_dataset(tmp_path).class_names
    with pytest.raises(UserError, match="sample submission"):
        load_dataset(sample)


def test_nor_are_predictions(tmp_path):
    write_pictures(tmp_path, "cat/{n}.png")
    rows = ((f"cat/{n}.png", label(n), 0.5) for n in ALL)
    write_table(tmp_path / "out.csv", ("id", "label", "confidence"), *rows)
    with pytest.raises(UserError, match="labels that are not their folders"):
        load_dataset(tmp_path)


def test_a_missing_file_is_not_mistaken_for_its_namesake(tmp_path):
    for n in ALL[1:]:
        write(tmp_path / f"x/{label(n)}/{n // 3}.png", encode(PICTURES[n]))
    (tmp_path / "x/dog/0.png").unlink()
    rows = ((f"/home/me/{label(n)}/{n // 3}.png", label(n)) for n in ALL)
    dataset = load_dataset(write_table(tmp_path / "labels.csv", ("path", "label"), *rows))
    assert [x.id for x in dataset.problems] == ["/home/me/cat/0.png", "/home/me/dog/0.png"]


@pytest.mark.parametrize("table", ["annotations/labels.csv", "mine/labels.csv"])
def test_images_in_a_folder_beside_the_tables(tmp_path, table):
    write_pictures(tmp_path, "images/p{n}.png")
    lines(tmp_path / table, ["image,breed", *(f"p{n},{label(n)}" for n in ALL)])
    check(load_dataset(tmp_path / table))
    check(load_dataset(tmp_path))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_table_in_each_split(tmp_path, suffix, capsys):
    for side, numbers in (("train", TRAIN), ("test", TEST)):
        rows = [{"file_name": f"{n % 24}.png", "species": label(n)} for n in numbers]
        for n in numbers:
            write(tmp_path / f"{side}/{n % 24}.png", encode(PICTURES[n]))
        path = tmp_path / side / f"metadata.{suffix}"
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        elif suffix == "jsonl":
            lines(path, map(json.dumps, rows))
        else:
            write_table(path, rows[0], *(row.values() for row in rows))
    for _ in ("decoded", "from the decoded copy"):
        check(dataset := load_dataset(tmp_path), TRAIN, TEST)
        assert capsys.readouterr().err.endswith(
            f"as the table train/metadata.{suffix}, with images in column file_name, labels in "
            f"column species; splits from test/metadata.{suffix}. Images: 24 train, 12 test.\n"
        )
    assert len(set(dataset.ids)) == 36


def test_one_table_for_images_in_train_and_test(tmp_path):
    write_pictures(tmp_path, "train/p{n}.png", TRAIN)
    write_pictures(tmp_path, "test/p{n}.png", TEST)
    write_table(tmp_path / "labels.csv", ("id", "label"), *((f"p{n}", label(n)) for n in ALL))
    check(load_dataset(tmp_path), TRAIN, TEST)


def test_another_column_of_a_test_table_is_not_its_labels(tmp_path):
    write_pictures(tmp_path, "images/p{n}.png")
    write_table(tmp_path / "train.csv", ("id", "dx"), *((f"p{n}", label(n)) for n in TRAIN))
    write_table(tmp_path / "test.csv", ("id", "clinic"), *((f"p{n}", n % 2) for n in TEST))
    check(load_dataset(tmp_path), TRAIN)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("list.txt", "my photos/p {n}.png {label}"),
        ("list.lst", "{n}\t{label}\tmy photos/p {n}.png"),
        ("list.csv", "{n},p {n},0.{n}1,{number},{label}"),
        ("list.txt", "# image, class and width\nmy photos/p {n}.png  {label} 8"),
    ],
)
def test_lists_with_no_header(tmp_path, name, line):
    write_pictures(tmp_path, "my photos/p {n}.png")
    texts = (line.format(n=n, label=label(n), number=n % 3) for n in ALL)
    check(load_dataset(lines(tmp_path / name, texts)))


def test_a_list_with_the_label_first(tmp_path):
    write_pictures(tmp_path, "my photos/p {n}.png")
    texts = (f"{n % 3} my photos/p {n}.png" for n in ALL)
    assert load_dataset(lines(tmp_path / "a.txt", texts)).labels.tolist() == [0, 1, 2] * 12


def test_class_names_with_spaces_in_a_list(tmp_path):
    write_pictures(tmp_path, "images/{n}.png")
    lines(tmp_path / "list.txt", (f"{n}.png red {label(n)}" for n in ALL))
    assert load_dataset(tmp_path).class_names == ("red cat", "red dog", "red fox")


def test_two_readings_are_both_named(tmp_path):
    write_pictures(tmp_path, "part_{part}/p{n}.png")
    rows = [(f"L{n // 2}", f"p{n}", label(n)) for n in ALL]
    write_table(tmp_path / "a.csv", ("lesion_id", "image_id", "dx"), *rows)
    with pytest.raises(UserError, match=r"columns lesion_id, dx of a\.csv.*--label-key"):
        load_dataset(tmp_path)
    check(dataset := load_dataset(tmp_path, ReadOptions(group_key="lesion_id")))
    assert len(set(dataset.groups)) == 18
    write_table(tmp_path / "b.csv", ("lesion_id", "image_id", "dx"), *rows)
    with pytest.raises(UserError, match=r"a\.csv, .*b\.csv could each be"):
        load_dataset(tmp_path, ReadOptions(label_key="dx"))


def test_class_folders_are_not_overruled_in_silence(tmp_path):
    write_pictures(tmp_path, "{label}/p{n}.png")
    rows = ((f"p{n}", "ab"[n % 2], "test" if n in TEST else "train") for n in ALL)
    write_table(tmp_path / "more.csv", ("id", "breed", "set"), *rows)
    with pytest.raises(UserError, match=r"--label-key.*--class-level 1"):
        load_dataset(tmp_path)
    check(load_dataset(tmp_path, ReadOptions(class_level=1, split_key="set")), TRAIN, TEST)
    assert load_dataset(tmp_path, ReadOptions(label_key="breed")).class_names == ("a", "b")


def test_a_table_that_cannot_be_read_gets_its_cause(tmp_path):
    write_pictures(tmp_path, "images/{n}.png")
    write(tmp_path / "labels.csv", "id,label\n0,café\n1,thé\n".encode("cp1252"))
    with pytest.raises(UserError, match="CSV UTF-8"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("pattern", ["pets/{label}/{n}.png", "a/b/train/{label}/{n}.png"])
def test_a_download_with_folders_too_many(tmp_path, pattern):
    check(load_dataset(write_pictures(tmp_path, pattern)))


def test_one_class_with_subfolders_can_still_be_scored(tmp_path):
    assert load_dataset(write_pictures(tmp_path, "test/cat/{part}/{n}.png")).class_names == ("cat",)


GREY = PICTURES[..., :1]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (["label", *(f"pixel{x}" for x in range(64))], lambda n, x: [label(n), *x]),
        (["", *(f"{x // 8}x{x % 8}" for x in range(64)), "kind"], lambda n, x: [n, *x, label(n)]),
        ([*range(64), "label"], lambda n, x: [*x / 255, label(n)]),
        (None, lambda n, x: [label(n), *x]),
        (["emotion", "pixels"], lambda n, x: [label(n), " ".join(map(str, x))]),
    ],
)
def test_pixels_in_a_table(tmp_path, header, row):
    for name, numbers in (("mnist_train.csv", TRAIN), ("mnist_test.csv", TEST)):
        rows = [row(n, GREY[n].ravel()) for n in numbers]
        write_table(tmp_path / name, *[header] * bool(header), *rows)
    check(load_dataset(tmp_path), TRAIN, TEST, GREY)


@pytest.mark.parametrize("label_first", [True, False])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_the_order_of_colours_and_the_end_with_the_label_are_told_by_values(
    tmp_path, label_first, axes
):
    flat = PICTURES.transpose(axes).reshape(36, -1)
    rows = ([n % 3, *x] if label_first else [*x, n % 3] for n, x in enumerate(flat))
    dataset = load_dataset(write_table(tmp_path / "data.csv", *rows))
    np.testing.assert_array_equal(dataset.images(), PICTURES)
    assert dataset.labels.tolist() == [0, 1, 2] * 12


def test_pixels_of_no_square_ask_for_their_shape_and_a_bad_row_costs_itself(tmp_path):
    rows = [[label(n), *PICTURES[n, :, :4].ravel()] for n in ALL]
    rows[3][5], rows[4][6] = "", "x"
    table = write_table(tmp_path / "a.csv", ["label", *(f"p{x}" for x in range(96))], *rows)
    with pytest.raises(UserError, match="96 pixels; give --raw-shape"):
        load_dataset(table)
    dataset = load_dataset(table, ReadOptions(raw_shape=(8, 4, 3)))
    np.testing.assert_array_equal(dataset.images(), np.delete(PICTURES[:, :, :4], [3, 4], 0))
    assert [problem.id for problem in dataset.problems] == ["a.csv line 5", "a.csv line 6"]


def test_many_one_hot_columns_are_no_pixels(tmp_path):
    write_pictures(tmp_path, "{n}.png")
    rows = ([n, *np.eye(70, dtype=int)[2 * n % 70]] for n in ALL)
    write_table(tmp_path / "a.csv", ["id", *(f"class{x}" for x in range(70))], *rows)
    assert load_dataset(tmp_path).class_names[:2] == ("class0", "class2")


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("x_{}.npy", "y_{}.npy"),
        ("X{}.npy", "Y{}.npy"),
        ("{}/images.npy", "{}/labels.npy"),
        ("kmnist-{}-imgs.npz", "kmnist-{}-labels.npz"),
    ],
)
def test_arrays_in_separate_files(tmp_path, images, labels):
    for side, numbers in (("train", TRAIN), ("test", TEST)):
        for name, array in ((images, PICTURES[numbers]), (labels, list(map(label, numbers)))):
            path = write(tmp_path / name.format(side), b"")
            (np.save if path.suffix == ".npy" else np.savez)(path, array)
    check(load_dataset(tmp_path), TRAIN, TEST)
    if images == "x_{}.npy":
        check(load_dataset(tmp_path / "x_train.npy"), TRAIN, TEST)


def write_parquet(path, numbers, withheld=False, **more):
    image = ({"bytes": encode(PICTURES[n]), "path": None} for n in numbers)
    columns = {"img": list(image), "label": [-1 if withheld else n % 3 for n in numbers]}
    features = {"label": {"names": CLASSES, "_type": "ClassLabel"}}
    notes = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns | more, metadata=notes), write(path, b""), row_group_size=5)


@pytest.mark.parametrize("name", ["data/{}-0000{}-of-00002.parquet", "default/{}/000{}.parquet"])
def test_parquet(tmp_path, name):
    write_parquet(tmp_path / name.format("train", 0), TRAIN[::3])  # one class alone
    write_parquet(tmp_path / name.format("train", 1), [n for n in TRAIN if n % 3])
    write_parquet(tmp_path / name.format("test", 0), TEST)
    write(tmp_path / "figure.png", encode(PICTURES[0]))
    check(load_dataset(tmp_path), TRAIN, TEST)


def test_withheld_labels_in_parquet_are_no_class(tmp_path):
    write_parquet(tmp_path / "train.parquet", TRAIN)
    write_parquet(tmp_path / "test.parquet", TEST, withheld=True)
    dataset = load_dataset(tmp_path)
    assert (dataset.class_names, set(dataset.labels[dataset.splits == "test"])) == (CLASSES, {-1})


def test_parquet_that_is_ambiguous_or_damaged(tmp_path):
    for version in ("small", "large"):
        write_parquet(tmp_path / version / "train.parquet", ALL)
    with pytest.raises(UserError, match="several versions of the data, in large, small"):
        load_dataset(tmp_path)
    path = tmp_path / "small/train.parquet"
    with pytest.raises(UserError, match="Download it again"):
        load_dataset(write(path, path.read_bytes()[:-100]))


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("data_batch_1", b"\x80\x02}q", "pickle"),
        ("data.h5", b"\x89HDF\r\n", "HDF5.*h5py"),
        ("train_32x32.mat", b"MATLAB 5.0 MAT-file", "loadmat"),
        ("scan.nii.gz", b"\x1f\x8b", "volume"),
        ("IM0001", bytes(128) + b"DICM", "DICOM"),
        ("labels.xlsx", b"PK", "CSV UTF-8"),
        *(
            (f"a.{x}", POINTER, "git lfs pull")
            for x in ["png", "csv", "zip", "npy", "npz", "parquet", "tfrecord"]
        ),
    ],
)
def test_what_is_not_read_is_named(tmp_path, name, content, kind):
    for data in (write(tmp_path / name, content), tmp_path):
        with pytest.raises(UserError, match=kind):
            load_dataset(data)


def test_another_download_beside_the_folder_is_no_list_of_its_images(tmp_path):
    write_pictures(tmp_path / "photos", "{label}/{n}.png")
    write_table(tmp_path / "mnist_train.csv", *([n % 3, *GREY[n].ravel()] for n in ALL))
    check(load_dataset(tmp_path / "photos"))


@pytest.mark.parametrize("gone", ["5.png", "*"])
def test_a_missing_training_image_is_not_the_test_image_of_its_number(tmp_path, gone):
    write_pictures(tmp_path, "train/{n}.png")
    write_pictures(tmp_path, "test/{n}.png")
    table = write_table(tmp_path / "train.csv", ("id", "label"), *((n, label(n)) for n in ALL))
    for path in list(tmp_path.glob(f"train/{gone}")):
        path.unlink()
    if gone == "*":
        write(tmp_path / "train.zip", b"")
        with pytest.raises(UserError, match=r"Unpack train\.zip"):
            load_dataset(table)
    else:
        assert [problem.id for problem in load_dataset(table).problems] == ["5"]


@pytest.mark.parametrize("index", ["", "Unnamed: 0", "id"])
def test_a_rows_number_is_not_its_image(tmp_path, index):
    write_pictures(tmp_path, "images/{n}.png")
    rows = ((row, n, label(n)) for row, n in enumerate(reversed(ALL)))
    write_table(tmp_path / "train.csv", (index, "image_id", "label"), *rows)
    check(load_dataset(tmp_path))


def test_images_are_not_taken_from_another_download(tmp_path):
    write_pictures(tmp_path, "other-image-contest/{n}.png")
    table = lines(tmp_path / "contest/train.csv", ["id,label", *(f"{n},{label(n)}" for n in ALL)])
    with pytest.raises(UserError, match="no such file"):
        load_dataset(table)


@pytest.mark.parametrize("title", ["cell_type", "model", "texture", "parasite"])
def test_a_label_column_is_not_passed_over_for_another(tmp_path, title):
    write_pictures(tmp_path, "p{n}.png")
    rows = ((f"p{n}", label(n), n % 2 + 5) for n in ALL)
    with pytest.raises(UserError, match=f"columns {title}, batch"):
        load_dataset(write_table(tmp_path / "a.csv", ("id", title, "batch"), *rows))


def test_class_folders_with_a_table_for_the_test_images(tmp_path):
    write_pictures(tmp_path, "train/{label}/{n}.png", TRAIN)
    write_pictures(tmp_path, "test/{n}.png", TEST)
    write_table(tmp_path / "test.csv", ("id", "label"), *((n, label(n)) for n in TEST))
    check(load_dataset(tmp_path), TRAIN, TEST)


def test_answers_for_the_test_images_are_not_trained_on(tmp_path):
    write_pictures(tmp_path, "train/{n}.png", TRAIN)
    write_pictures(tmp_path, "test/{n}.png", TEST)
    write_table(tmp_path / "mine.csv", ("id", "label"), *((n, label(n)) for n in TEST))
    with pytest.raises(UserError, match="Cannot use"):
        load_dataset(tmp_path)


def test_parquet_files_that_differ(tmp_path, capsys):
    write_parquet(tmp_path / "train.parquet", TRAIN)
    write_parquet(tmp_path / "extra.parquet", TEST)
    check(load_dataset(tmp_path), TRAIN)
    assert "not using extra.parquet" in capsys.readouterr().err
    test = pq.read_table(tmp_path / "extra.parquet")
    pq.write_table(test.drop_columns("label"), tmp_path / "test.parquet")
    assert load_dataset(tmp_path).labels.tolist().count(-1) == 12
    notes = {"info": {"features": {"label": {"names": CLASSES[::-1]}}}}
    renumbered = test.replace_schema_metadata({"huggingface": json.dumps(notes)})
    pq.write_table(renumbered, tmp_path / "test.parquet")
    with pytest.raises(UserError, match="number the classes differently"):
        load_dataset(tmp_path)


def test_json_lines_with_old_line_ends_and_padding(tmp_path):
    write_pictures(tmp_path, "{n}.png")
    rows = (json.dumps({"file_name": f"{n}.png", "label": label(n) + "\0" * (n % 2)}) for n in ALL)
    check(load_dataset(write(tmp_path / "metadata.jsonl", "\r".join(rows).encode())))


def test_a_class_called_path_is_no_header(tmp_path):
    write_pictures(tmp_path, "images/p{n}.png")
    rows = [(f"p{n}", ("road", "grass", "path")[n % 3]) for n in ALL]
    table = write_table(tmp_path / "labels.csv", ("image_id", "label"), *rows)
    assert load_dataset(table).class_counts() == {"grass": 12, "path": 12, "road": 12}


def test_the_first_row_of_hashes_is_no_header(tmp_path):
    hashes = [hashlib.sha1(bytes([n])).hexdigest()[:12] for n in ALL]
    for n in ALL:
        write(tmp_path / f"images/{hashes[n]}.png", encode(PICTURES[n]))
    check(load_dataset(write_table(tmp_path / "x.csv", *((hashes[n], label(n)) for n in ALL))))


def test_a_class_called_train_keeps_its_test_images(tmp_path):
    names = [
        f"{'test' if n in TEST else 'train'}/{('bus', 'car', 'train')[n % 3]}/{n}.png" for n in ALL
    ]
    for n in ALL:
        write(tmp_path / names[n], encode(PICTURES[n]))
    table = write_table(tmp_path / "x.csv", ("path", "label"), *((names[n], n % 3) for n in ALL))
    dataset = load_dataset(table)
    assert set(dataset.ids[dataset.splits == "test"]) == set(names[24:])


@pytest.mark.parametrize("inner", ["", "{n}/"])
def test_classes_may_all_be_kinds_of_train(tmp_path, inner):
    write_pictures(tmp_path, "{label}_train/" + inner + "{n}.png")
    assert load_dataset(tmp_path).class_counts() == {f"{x}_train": 12 for x in CLASSES}


def test_a_flat_test_folder_that_repeats_its_name_is_no_class(tmp_path):
    write_pictures(tmp_path, "train/train/{label}/{n}.png", TRAIN)
    write_pictures(tmp_path, "test/test/{n}.png", TEST)
    assert load_dataset(tmp_path).class_counts() == dict.fromkeys(CLASSES, 8)


def test_the_array_that_is_named_is_the_one_read(tmp_path):
    np.save(tmp_path / "X.npy", PICTURES[:, :6, :6])
    np.save(tmp_path / "X_whole.npy", PICTURES)
    np.save(tmp_path / "y.npy", [label(n) for n in ALL])
    check(load_dataset(tmp_path / "X_whole.npy"))
    assert load_dataset(tmp_path / "y.npy").image_shape == (6, 6, 3)


def test_a_pattern_ignores_the_folders_that_a_walk_ignores(tmp_path):
    write_pictures(tmp_path, "{label}/{n}.png")
    write_pictures(tmp_path, "audit/figures/{n}.png", [0])
    write_pictures(tmp_path, "__MACOSX/cat/{n}.png", [0])
    outputs.mark_as_output(tmp_path / "audit")
    check(load_dataset(tmp_path / "**/*.png"))
