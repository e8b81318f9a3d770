"""What is not a class never becomes one: the right reading, or a message that names the cause."""

import pytest
from helpers import encode, noise, write, write_table

from imgcls_jax import ReadOptions, UserError
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.data.splitting import split

CLASSES = ("cat", "dog", "fox")
ROWS = [(f"p{number}", CLASSES[number % 3]) for number in range(36)]


def lay_out(root, *patterns):
    """A picture for each row and pattern. {side} is "train" or, for the last nine, "test"."""
    for version, pattern in enumerate(patterns):
        for number, (name, label) in enumerate(ROWS):
            side, part = "test" if number >= 27 else "train", 1 + number // 18
            path = pattern.format(name=name, label=label, side=side, Side=side.title(), part=part)
            write(root / path, encode(noise(4, 4, 3, seed=100 * version + number)))
    return root


@pytest.mark.parametrize(
    "pattern",
    [
        "{Side}Images/{label}/{name}.png",
        "{side} set/{label}/{name}.png",
        "{label}/{side}/{name}.png",
    ],
)
def test_splits_under_other_names_or_inside_the_classes(tmp_path, pattern):
    splits = split(load_dataset(lay_out(tmp_path, pattern)))
    assert splits.train.class_names == CLASSES
    assert sorted(int(id[-6:-4]) for id in splits.test.ids) == list(range(27, 36))


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["{label}/{name}.png", "pets/{label}/{name}.png"], "pets has cat, dog, fox in it again"),
        (["lernen/{label}/{name}.png", "pruefen/{label}/x{name}.png"], "same subfolders"),
        (["part_{part}/{name}.png"], "parts of a download"),
        (["images/{name}.png", "masks/{name}.png"], "masks looks like no class"),
        (["{label}/{name}.png", "small/{name}.png"], "small looks like no class"),
        (["{label}/{name}.png", "{label}/{name}_mask.png"], "belong to another"),
        (["{label}/images/{name}.png", "{label}/masks/{name}.png"], "belong to another"),
        (["{label}/{name}.png", "Cat/x{name}.png"], "'Cat' and 'cat'"),
    ],
)
def test_folders_that_are_no_classes_are_named(tmp_path, patterns, message):
    with pytest.raises(UserError, match=message):
        load_dataset(lay_out(tmp_path, *patterns))


def test_classes_that_each_count_from_0_raise_no_doubt(tmp_path):
    for number in range(36):
        content = encode(noise(4, 4, seed=number))
        write(tmp_path / CLASSES[number % 3] / f"IMG_{number // 3}.png", content)
    assert load_dataset(tmp_path).class_names == CLASSES


def test_the_advice_to_name_a_level_works(tmp_path):
    lay_out(tmp_path, "batch{part}/{label}/{name}.png")
    with pytest.raises(UserError, match="--class-level 2"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, ReadOptions(class_level=2)).class_names == CLASSES


def test_parts_beside_a_table_take_their_labels_from_it(tmp_path):
    lay_out(tmp_path, "part_{part}/{name}.png")
    write_table(tmp_path / "metadata.csv", ("image_id", "dx"), *ROWS)
    assert load_dataset(tmp_path).class_counts() == dict.fromkeys(CLASSES, 12)


def labelled(folder, change):
    lay_out(folder, "{name}.png")
    rows = [(f"{name}.png", change(x) if i % 5 == 0 else x) for i, (name, x) in enumerate(ROWS)]
    return write_table(folder / "labels.csv", ("path", "label"), *rows)


@pytest.mark.parametrize("mark", ["NA", "N/A", "nan", "NULL", "None", "?", "-", "<NA>"])
def test_a_mark_for_a_missing_label_is_no_class(tmp_path, mark):
    dataset = load_dataset(labelled(tmp_path, lambda _: mark))
    with pytest.raises(UserError, match=r"(?s)8 bad inputs.*p35\.png: is marked"):
        split(dataset)
    assert split(dataset, skip_bad=True).train.class_names == CLASSES


@pytest.mark.parametrize(
    "names", [("AS", "EU", "NA"), ("Mild", "None", "Severe"), ("-1", "0", "1")]
)
def test_a_class_that_only_looks_like_such_a_mark_stays(tmp_path, names):
    lay_out(tmp_path, "{name}.png")
    rows = [(f"{name}.png", names[CLASSES.index(label)]) for name, label in ROWS]
    assert (
        load_dataset(write_table(tmp_path / "a.csv", ("path", "label"), *rows)).class_names == names
    )


@pytest.mark.parametrize("form", ["{} fox", "{}|owl", "{}, fox", "['{}', 'owl']", "{};fox"])
def test_several_labels_in_a_cell(tmp_path, form):
    with pytest.raises(UserError, match="Multi-label data is not supported"):
        load_dataset(labelled(tmp_path, form.format))


def test_a_name_of_two_words_is_one_class(tmp_path):
    assert "red fox" in load_dataset(labelled(tmp_path, lambda _: "red fox")).class_names


def test_one_hot_columns_are_read_together_and_never_one_alone(tmp_path):
    lay_out(tmp_path, "{name}.png")
    rows = [(f"{name}.png", *(int(x == label) for x in CLASSES)) for name, label in ROWS]
    table = write_table(tmp_path / "_classes.csv", ("filename", *CLASSES), *rows)
    assert load_dataset(table).labels.tolist() == [0, 1, 2] * 12
    with pytest.raises(UserError, match="dog is one of the one-hot columns"):
        load_dataset(table, ReadOptions(label_key="dog"))


def test_in_a_one_hot_table_a_blank_is_0_and_an_odd_cell_costs_its_row_alone(tmp_path):
    lay_out(tmp_path, "{name}.png")
    rows = [[f"{name}.png", *("1E+00" * (x == label) for x in CLASSES)] for name, label in ROWS]
    rows[0][2] = "#REF!"
    dataset = load_dataset(write_table(tmp_path / "a.csv", ("filename", *CLASSES), *rows))
    assert dataset.labels.tolist() == [-1, 1, 2] + [0, 1, 2] * 11
    assert "under cat, dog, fox" in dataset.why_unlabelled


def test_an_unknown_header_is_reported_without_any_of_the_rows(tmp_path):
    rows = [(name, label, "Jane Doe") for name, label in ROWS]
    with pytest.raises(UserError, match="Its columns are Bild, Art, Halter") as error:
        load_dataset(write_table(tmp_path / "a.csv", ("Bild", "Art", "Halter"), *rows))
    assert "Doe" not in str(error.value)
