"""Imports point one way: down the table in docs/architecture.md."""

import re
from pathlib import Path

import imgcls_jax

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "imgcls_jax"


def test_each_part_imports_only_those_below_it():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    order = [name for row in rows for name in re.findall(r"`(\w+)(?:/|\.py)`", row)]
    assert sorted(order) == sorted(x.stem for x in PACKAGE.iterdir() if x.name[0] not in "_.")
    stub = (PACKAGE / "__init__.pyi").read_text()
    homes = {name: home for home, name in re.findall(r"from \.(\w+)\S* import (\w+)", stub)}
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if part in order:
            text = re.sub(r"def _repr_html_.*\n.*", "", path.read_text())  # the one exception
            lines = re.findall(r"from imgcls_jax(?:\.(\w+)| import (.*))", text)
            imported = {name for line in lines for name in re.findall(r"\w+", " ".join(line))}
            imported |= {homes.get(name) for name in imported}
            assert not imported & set(order[: order.index(part)]), path


def test_every_public_name_can_be_imported_and_is_listed():
    assert {*imgcls_jax.__all__, "models"} <= set(dir(imgcls_jax))
    assert all(getattr(imgcls_jax, name) for name in dir(imgcls_jax))
