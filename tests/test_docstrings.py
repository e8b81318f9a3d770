"""Public names explain their arguments and results, and scripts say what to expect."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import imgcls_jax

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted((ROOT / "experiments").glob("*.py"))


def public(module):
    own = [x for x in vars(module).values() if getattr(x, "__module__", "") == module.__name__]
    for value in [getattr(module, name) for name in getattr(module, "__all__", ())] or own:
        if inspect.ismodule(value):
            yield from public(value)
        elif not getattr(value, "__name__", "_").startswith("_"):
            yield value


@pytest.mark.parametrize("value", dict.fromkeys(public(imgcls_jax)), ids=lambda x: x.__name__)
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
    if "Experiment(" in path.read_text():
        expected = re.search(r"Expect (.*?%).*? (seconds|minutes|hours) on two .*?cores", text)
        results = (ROOT / "docs/results.md").read_text()
        assert any(f"`{path.stem}" in x and expected[1] in x for x in results.splitlines())
