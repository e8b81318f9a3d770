"""Public names explain their arguments and results, and scripts say what to expect."""

import ast
import dataclasses
import inspect
import re
import runpy
from pathlib import Path

import pytest

import imgcls_jax

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted((ROOT / "experiments").glob("*.py"))
REFERENCE = runpy.run_path(str(ROOT / "docs/make_reference.py"))
PUBLIC = dict.fromkeys(x for *_, x in REFERENCE["public"](imgcls_jax) if hasattr(x, "__name__"))


def test_the_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text() == REFERENCE["page"](), "Write it again."


@pytest.mark.parametrize("value", PUBLIC, ids=lambda x: x.__name__)
def test_a_public_name_explains_its_arguments_and_result(value):
    text = ast.get_docstring(ast.parse(inspect.getsource(value)).body[0])
    assert text
    explained = re.findall(r"\w+", " ".join(re.findall(r"^    ([\w, ]+):", text, re.M)))
    if inspect.isfunction(value):
        signature = inspect.signature(value)
        assert set(signature.parameters) <= set(explained)
        assert ("Returns:" in text) == (signature.return_annotation is not None)
    elif value.__module__.startswith("imgcls_jax.models"):
        assert {x.name for x in dataclasses.fields(value)} - {"parent", "name"} == set(explained)


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_gives_its_command_and_the_published_accuracy_with_a_time(path):
    text = " ".join(ast.get_docstring(ast.parse(path.read_text())).split())
    assert f"python -m experiments.{path.stem}" in text
    if re.search(r"Experiment\(|experiment = replace\(", path.read_text()):
        expected = re.search(r"Expect (.*?%).*? (seconds|minutes|hours) on two .*?cores", text)
        results = (ROOT / "docs/results.md").read_text()
        assert any(f"`{path.stem}" in x and expected[1] in x for x in results.splitlines())
