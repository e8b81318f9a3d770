"""The manual's Python runs, and its links lead somewhere."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from imgcls_jax import ReadOptions
from imgcls_jax.data.cache import cached
from imgcls_jax.data.loading import load_dataset

ROOT = Path(__file__).parents[1]


def run_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    names = {"__name__": "manual"}
    exec("\n".join(blocks).replace("epochs=5", "epochs=1"), names)
    return names


@pytest.mark.slow
def test_the_experiment_examples_run_in_order():
    sums = run_examples("experiments.md")["sums"]
    assert sums["loss"] / sums["images"] < 1.6  # chance is 2.3


@pytest.mark.slow
def test_the_notebook_examples_run_in_order(no_report):
    names = run_examples("notebooks.md")
    assert names["evaluation"].accuracy > 0.6
    assert names["activations"].shape == (4, 28, 28, 32)
    assert names["finished"].result["test_accuracy"] == names["evaluation"].accuracy


@pytest.mark.slow
def test_the_recipe_example_runs(no_report):
    assert run_examples("recipes.md")["result"]["test_accuracy_tta"] > 0.6


def test_links_lead_to_a_page_and_a_heading():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


@pytest.mark.slow
def test_the_parts_that_the_architecture_page_adds_work(no_report, photos, tmp_path):
    names = run_examples("architecture.md")
    assert names["finished"].result["test_accuracy"] > 0.6
    with closing(sqlite3.connect(tmp_path / "photos.db")) as database, database:
        rows = [(str(x), x.read_bytes(), x.parent.name) for x in photos.glob("*/*.png")]
        database.execute("CREATE TABLE photos (name, image, label)")
        database.executemany("INSERT INTO photos VALUES (?, ?, ?)", rows)
    stored = cached("stored", names["source"](tmp_path / "photos.db"), ReadOptions(), None)
    assert stored.class_counts() == load_dataset(photos).class_counts()
