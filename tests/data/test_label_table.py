import pytest
from helpers import encode, noise, write

from imgcls_jax import ReadOptions, UserError
from imgcls_jax.data.loading import load_dataset

CLEAN = "path,label\nimg/a.png,café\nimg/b b.png,개\n"


@pytest.fixture
def load(tmp_path):
    for seed, name in enumerate(("a.png", "b b.png")):
        write(tmp_path / "img" / name, encode(noise(4, 4, seed=seed)))

    def load(text, encoding="utf-8", **options):
        path = write(tmp_path / "labels.csv", text.encode(encoding))
        return load_dataset(path, ReadOptions(**options))

    return load


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace("\n", "\r"), "utf-8"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        ("sep=;\n" + CLEAN.replace(",", ";"), "utf-8"),
        ("My photos,,\n,,\n" + CLEAN.replace("\n", ",\n,,\n"), "utf-8"),
        (CLEAN.replace(",", " , ").replace("/", "\\"), "utf-8"),
        (CLEAN.replace("é", "e\u0301"), "utf-8"),
        (CLEAN.removeprefix("path,label\n"), "utf-8"),
        (',"Class","File Name",note\n0,"café","img/a.png","x, y"\n1,개,img/b b.png,', "utf-8"),
    ],
)
def test_as_a_spreadsheet_saves_it(load, text, encoding):
    dataset = load(text, encoding)
    assert dataset.class_names == ("café", "개")
    assert dataset.labels.tolist() == [0, 1]
    assert dataset.ids.tolist() == ["img/a.png", "img/b b.png"]
    assert not dataset.problems


def test_failed_formulas_and_labels_that_look_like_headings(load):
    dataset = load("img/a.png,file\nimg/b b.png,#N/A\n")
    assert (dataset.class_names, dataset.labels.tolist()) == (("file",), [0, -1])


def test_named_columns_splits_and_numbers(load):
    text = "photo,kind,split\nimg/a.png,10.0,Test\nimg/b b.png,9,val\n"
    dataset = load(text, image_key="photo", label_key="kind")
    assert dataset.class_names == ("9", "10")
    assert dataset.splits.tolist() == ["test", "validation"]


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (CLEAN.replace("개", "dog"), "cp1252", "CSV UTF-8"),
        (CLEAN.replace("개", "Café"), "utf-8", "'Café' and 'café'"),
        (CLEAN.replace("café", '"café'), "utf-8", "quotation marks"),
        (CLEAN.replace("개", "café."), "utf-8", "'café' and 'café.'"),
        ("", "utf-8", "no column called path"),
    ],
)
def test_ambiguous_files_get_their_cause(load, text, encoding, message):
    with pytest.raises(UserError, match=message):
        load(text, encoding)


def test_bad_rows_are_all_named(load):
    dataset = load(CLEAN + "img/gone.png,x\nimg/a.png,other\n,x\nimg/a.png,x,y\n")
    assert [(problem.id, problem.reason[:12]) for problem in dataset.problems] == [
        ("img/gone.png", "no such file"),
        ("labels.csv line 5", "gives img/a."),
        ("labels.csv line 6", "has no path"),
        ("labels.csv line 7", "has more cel"),
    ]


def test_an_edited_image_is_decoded_again_though_the_list_is_the_same(load, tmp_path):
    load(CLEAN)
    write(tmp_path / "img/a.png", encode(noise(4, 4, seed=9)))
    assert (load_dataset(tmp_path / "labels.csv").images()[0] == noise(4, 4, 1, seed=9)).all()
