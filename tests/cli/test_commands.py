"""The commands, and how users' names come out of them."""

import csv
import json
import re
import warnings

import pytest
from helpers import COLOURS, python, tiny_experiment, write, write_photos

from imgcls_jax import augment, main, run
from imgcls_jax.cli import imgcls
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.reports import drawing
from imgcls_jax.runtime.text import csv_line

NAMES = ["=1+1", "$\\frac{a$ <img src=x onerror=alert(1)>", "[red]\x1b[2J 고양이"]


@pytest.fixture
def command(capsys):
    def command(*args):
        capsys.readouterr()
        imgcls(list(map(str, args)))
        return capsys.readouterr().out

    return command


@pytest.fixture(scope="module")
def odd_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    colours = dict(zip(NAMES, [(200, 40, 40), (40, 200, 40), (40, 40, 200)], strict=True))
    data = write_photos(folder / "data", colours=colours)
    experiment = tiny_experiment(data, comment="<script>", augment=augment.flip)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        return run(experiment, folder / "run")


def test_help_imports_no_jax():
    done = python("-X", "importtime", "-m", "imgcls_jax", "--help")
    assert "predict" in done.stdout
    assert not re.search(r"\| +(jax|numpy)\b", done.stderr)


def test_a_scripts_flags(photos, tmp_path, capsys, no_report):
    flags = "--epochs 1 --batch-size 4 --learning-rate 0.1 --seed 3 --image-size 6 --train-size 9"
    args = [*flags.split(), "--validation", "0.25", "--comment", "a b", "--skip-bad"]
    main(tiny_experiment("unused"), [*args, "--data", str(photos), "--out", str(tmp_path)])
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["images"] == {"train": 9, "validation": 12, "test": 12}
    assert config["preprocessing"]["image_shape"] == [6, 6, 3]
    expected = {"epochs": 1, "batch_size": 4, "learning_rate": 0.1, "seed": 3, "comment": "a b"}
    assert expected.items() <= config["settings"].items()
    printed = capsys.readouterr()
    assert "Score" in printed.out and "epoch 1/1" in printed.err and "epoch 1/1" not in printed.out


@pytest.mark.parametrize(
    "args",
    [
        ("evaluate", "nowhere"),
        ("evaluate",),
        ("inspect", "no/such/*.tfrecord"),
        ("inspect", "fashion_mnist_sample", "--image-size", "big"),
        ("pack", "fashion_mnist_sample", "out", "--gzp"),
        ("trian",),
    ],
)
def test_a_mistake_is_two_lines_at_most(command, capsys, args):
    with pytest.raises(SystemExit) as stop:
        command(*args)
    printed = capsys.readouterr()
    assert (stop.value.code, printed.out) == (2, "")
    assert 1 <= len(printed.err.splitlines()) <= 2


def test_predict(command, finished, photos):
    rows = list(csv.reader(command("predict", finished.folder, photos).splitlines()))
    assert rows[0] == ["id", "label", "confidence"]
    assert len(rows) == 61 and all(f"/{label}/" in id for id, label, _ in rows[1:])
    row = json.loads(command("predict", finished.folder, rows[1][0], "--top-k", 2, "--json"))
    assert list(row) == ["id", "label", "confidence", "label_2", "confidence_2"]


def test_inspect(command, tmp_path):
    data = write_photos(tmp_path / "data", each=2)
    write(data / "red/copy.png", (data / "red/0_0.png").read_bytes())
    write(data / "red/bad.png", b"")
    facts = json.loads(command("inspect", data, "--out", tmp_path / "out", "--json"))
    assert facts["classes"] == {"train": {"blue": 2, "green": 2, "red": 3}}
    assert (facts["image_shape"], facts["repeats"]) == ([8, 8, 3], 1)
    assert facts["pixels"]["mean"] == pytest.approx(280 / 3, abs=3)
    assert [problem["id"] for problem in facts["problems"]] == ["red/bad.png"]
    assert len(list((tmp_path / "out").glob("*.png"))) == 4


def test_names_stay_text_in_the_page(odd_run):
    page = (odd_run.folder / "report.html").read_text()
    assert "<script" not in page and "<img src=x" not in page
    assert "&lt;img src=x onerror=alert(1)&gt;" in page
    sources = re.findall(r'src="([^"]*)"', page)
    assert len(sources) >= 8 and all(source.startswith("data:image/png") for source in sources)


def test_names_stay_text_in_the_terminal_and_the_csv(command, odd_run):
    printed = command("evaluate", odd_run.folder)
    assert "[red]\\x1b[2J 고양이" in printed and "\x1b" not in printed
    rows = csv.DictReader(command("predict", odd_run.folder, odd_run.config["source"]).splitlines())
    assert {row["label"] for row in rows} == {"'=1+1", NAMES[1], "[red]\\x1b[2J 고양이"}
    assert (
        csv_line(["-3", "-3+A1", "@x", " +1", "a,b", -0.5]) == "-3,'-3+A1,'@x,' +1,\"a,b\",-0.5\n"
    )


def test_names_in_figures_stay_apart_and_readable():
    long = ["a" * 20 + middle + "z" * 20 for middle in "12"]
    names = drawing.drawable([*long, "\U0010fffd", "short"], width=18)
    assert len(set(names)) == 4 and max(map(len, names)) <= 18
    assert names[2:] == ["class #2", "short"]


def test_commands_that_are_run_inside_the_data_add_nothing_to_it(command, tmp_path, monkeypatch):
    monkeypatch.chdir(write_photos(tmp_path, each=2))
    command("inspect", ".")
    command("audit", ".")
    assert list(tmp_path.glob("runs/*/*/*.png"))
    dataset = load_dataset(".")
    assert (len(dataset), dataset.class_names, dataset.problems) == (6, tuple(COLOURS), ())


def test_in_a_notebook_main_ignores_the_kernels_flags(photos, monkeypatch, capsys, no_report):
    monkeypatch.setattr("sys.argv", ["lib/ipykernel_launcher.py", "-f", "kernel.json"])
    main(tiny_experiment(photos, epochs=1))
    assert "Score" in capsys.readouterr().out
