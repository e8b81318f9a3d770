"""The commands, and how users' names come out of them."""

import csv
import json
import re
import tomllib
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import optax
import pytest
from helpers import COLOURS, python, tiny_experiment, write, write_photos

from imgcls_jax import ReadOptions, UserError, augment, compare, evaluate, main, optimizers, run
from imgcls_jax.cli import imgcls
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.reports import drawing, fonts, tables
from imgcls_jax.run_folder.config import _describe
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


@pytest.mark.slow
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
    names = drawing.class_labels([*long, "\U0010fffd", "short"], width=18)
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


def test_in_a_notebook_a_mistake_is_an_exception_and_no_exit(photos, monkeypatch):
    monkeypatch.setattr("sys.argv", ["lib/ipykernel_launcher.py"])
    with pytest.raises(UserError, match="--epochs must be at least 1"):
        main(tiny_experiment(photos, epochs=0))


def test_in_a_notebook_things_show_themselves_and_names_stay_text(odd_run):
    evaluation = evaluate(odd_run)
    shown = [odd_run, evaluation, evaluation.dataset, compare(odd_run)]
    pages = [x._repr_html_() for x in shown]
    assert [page.count('src="data:image/png') for page in pages] == [1, 2, 2, 1]
    assert all(f"{odd_run.result['score']:.2f}" in pages[i] for i in (0, 1, 3))
    assert "&lt;img src=x" in pages[1]
    assert not any("<img src=x" in page or "<script" in page or "\x1b" in page for page in pages)


@pytest.mark.parametrize(
    ("args", "meant"),
    [
        (["--lr", "0.1"], "--learning-rate"),
        (["--lr=0.1"], "--learning-rate"),
        (["--epoch", "1"], "--epochs"),
        (["--data", "cifar-10"], "cifar10?"),
        (["--data", "CIFAR100"], "cifar100?"),
        (["--data", "fashionmnist"], "fashion_mnist?"),
        (["--data", "my_photo"], "my_photos?"),
        (["--data", "./my_photo/train"], "my_photos?"),
    ],
)
def test_a_near_miss_gets_a_suggestion(args, meant, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_photos").mkdir()
    with pytest.raises(SystemExit):
        main(tiny_experiment(photos), args)
    assert re.search(f"you mean(t:)? {re.escape(meant)}", capsys.readouterr().err)


def test_the_version(command):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert command("--version") == f"imgcls-jax {project['version']}\n"


def test_a_name_without_a_font_gets_a_key_and_the_font_to_install(monkeypatch):
    for module in (drawing, fonts):
        monkeypatch.setattr(module, "font_for", lambda letter: letter.isascii() or None)
    names = ["cat", "고양이", "बिल्ली"]
    assert drawing.class_labels(names) == ["cat", "class #1", "class #2"]
    assert drawing.drawable(["a고.png"]) == ["a?.png"]
    key = drawing.class_key(names)
    assert "#1 is 고양이, #2 is बिल्ली" in key and "fonts-noto-core fonts-noto-cjk" in key
    assert drawing.class_key(["cat"]) == ""
    assert drawing.class_key(["🦒"]) == "In figures, class #0 is 🦒."
    assert len(drawing.class_key(["고양이"] * 3000)) < 2000


def test_a_font_that_matplotlib_has_not_listed_yet_is_found(monkeypatch):
    manager = fonts.font_manager.fontManager
    paths = [x.fname for x in manager.ttflist if "STIXGeneral" in x.fname]
    monkeypatch.setattr(manager, "ttflist", [x for x in manager.ttflist if x.name == "DejaVu Sans"])
    monkeypatch.setattr(fonts.font_manager, "findSystemFonts", lambda: paths)
    monkeypatch.setattr(fonts, "_installed_fonts", fonts._installed_fonts.__wrapped__)
    assert fonts.font_for.__wrapped__("\N{SCRIPT SMALL G}") == "STIXGeneral"


def test_the_report_shows_settings_as_a_script_writes_them():
    augmentation = augment.compose(augment.flip, partial(augment.padded_crop, padding=4))
    optimizer = optimizers.averaged(optimizers.grouped({"*_bias": optax.adam}))
    experiment = tiny_experiment("_my(data)", augment=augmentation, optimizer=optimizer)
    rows = dict(tables.setting_rows({"settings": _describe(experiment)}))
    assert rows["augment"] == "compose([flip, padded_crop(padding=4)])"
    assert rows["optimizer"] == "averaged(grouped({*_bias: adam}), 0.99)"
    assert rows["data"] == "_my(data)" and "fold" not in rows


@pytest.mark.parametrize(
    "flags", [["inspect", "--out=~/x"], ["audit", "--out=~/x"], ["pack", "~/x"]]
)
def test_a_tilde_is_the_home_folder(command, photos, tmp_path, monkeypatch, flags):
    monkeypatch.setenv("HOME", str(tmp_path))
    command(flags[0], photos, flags[1])
    assert any((tmp_path / "x").iterdir()) and not Path("~").exists()


def test_what_cannot_be_done_is_not_passed_over(finished):
    with pytest.raises(UserError, match="Name it with --data"):
        evaluate(finished, reading=ReadOptions(label_key="other"))
    with pytest.raises(UserError, match="at least one image"):
        finished.logits(np.zeros((0, 8, 8, 3), np.uint8))
