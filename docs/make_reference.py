"""Write docs/reference.md from the docstrings of the public names.

python docs/make_reference.py
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import imgcls_jax

INTRODUCTION = """# Reference

Every public name, with its docstring. `python docs/make_reference.py` writes this page.
"""


def public(module: ModuleType, path: str = "imgcls_jax") -> Iterator[tuple[str, str, Any]]:
    """The module to import from, the name and the value. A module's own come before its parts'."""
    own = [n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__]
    named = {x: getattr(module, x) for x in getattr(module, "__all__", own) if x[0] != "_"}
    yield from ((path, name, x) for name, x in named.items() if not inspect.ismodule(x))
    for name, part in named.items():
        if inspect.ismodule(part):
            yield from public(part, f"{path}.{name}")


def describe(name: str, value: Any) -> str:
    if isinstance(value, partial):
        settings = ", ".join(f"{key}={x}" for key, x in value.keywords.items())
        return f"{name} = partial({value.func.__name__}, {settings})"
    # From the source, since a dataclass and linen each add to a docstring or a signature.
    return outline(ast.parse(inspect.getsource(value)).body[0])


def outline(node: Any) -> str:
    """The definition without its code: the signature, the docstring, and a class's members."""
    text = ast.get_docstring(node) or ""
    lines = [f'"""{text}\n"""' if "\n" in text else f'"""{text}"""']
    if isinstance(node, ast.FunctionDef):
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        is_property = any("property" in ast.unparse(x) for x in node.decorator_list)
        head = "@property\n" * is_property + f"def {node.name}({ast.unparse(node.args)}):"
    else:
        head = f"class {node.name}:"
        for before, member in pairwise([node, *node.body]):
            if isinstance(member, ast.AnnAssign) and ast.unparse(member.target)[0] != "_":
                lines.append(ast.unparse(member))
            elif isinstance(member, ast.Expr) and isinstance(before, ast.AnnAssign):
                lines.append(f'"""{inspect.cleandoc(member.value.value)}"""')
            elif isinstance(member, ast.FunctionDef) and member.name[0] != "_":
                lines += [f"\n{outline(member)}"] if ast.get_docstring(member) else []
    return f"{head}\n{textwrap.indent('\n'.join(lines), '    ')}"


def page() -> str:
    parts = [INTRODUCTION]
    for path, entries in groupby(public(imgcls_jax), lambda entry: entry[0]):
        parts.append(f"## `{path}`\n")
        for _, name, value in entries:
            parts.append(f"### `{name}`\n\n```python\n{describe(name, value)}\n```\n")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page(), encoding="utf-8")
