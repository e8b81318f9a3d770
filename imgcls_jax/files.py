"""Where the project keeps things, and writing them so that a crash leaves no half of one."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from imgcls_jax.errors import UserError


def data_folder() -> Path:
    chosen = os.environ.get("IMGCLS_DATA") or platformdirs.user_cache_dir("imgcls-jax")
    return Path(chosen).expanduser().absolute()


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path to make a file or folder at, which becomes `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        draft = Path(scratch) / target.name
        yield draft
        draft.replace(target)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(content, indent=indent, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise UserError(f"{path} is damaged. Restore it from a copy.") from error
