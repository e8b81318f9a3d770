"""The manual's Python runs, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

from imgcls_jax import ReadOptions
from imgcls_jax.data.cache import cached
from imgcls_jax.data.loading import load_dataset

ROOT = Path(__file__).parents[1]


def run_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    names = {"__name__": "manual"}
    exec("\n".join(blocks).replace("epochs=5", "epochs=1"), names)
    return names


def test_the_experiment_examples_run_in_order(no_report):
    names = run_examples("experiments.md")
    assert names["evaluation"].accuracy > 0.6
    assert names["activations"].shape == (4, 28, 28, 16)
    assert names["sums"]["images"] == 4


def test_the_recipe_example_runs(no_report):
    assert run_examples("recipes.md")["result"]["test_accuracy_tta"] > 0.6


def test_links():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_parts_that_the_architecture_page_adds_work(no_report, photos, tmp_path):
    names = run_examples("architecture.md")
    assert names["finished"].result["test_accuracy"] > 0.6
    archive = Path(shutil.make_archive(tmp_path / "photos", "zip", photos))
    zipped = cached("zipped", names["source"](archive), ReadOptions(), None)
    assert zipped.class_counts() == load_dataset(photos).class_counts()
