"""What all commands share: results on standard output, mistakes without a traceback."""

import io
import json
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from itertools import dropwhile
from pathlib import Path
from typing import Any

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from imgcls_jax.cli import flag_errors
from imgcls_jax.errors import Interrupted, UserError, memory_explained
from imgcls_jax.runtime import terminal
from imgcls_jax.runtime.text import csv_line

_types = ConstructorRegistry()


@_types.primitive_rule
def _path_rule(kind: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    """Expands ~, which a shell leaves as it is in --out=~/x."""
    if kind.type is not Path:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="PATH",
        instance_from_str=lambda words: Path(os.path.expanduser(words[0])),  # noqa: PTH111 (it never raises)
        is_instance=lambda value: isinstance(value, Path),
        str_from_instance=lambda path: [str(path)],
    )


def parse(
    spec: Any, args: list[str] | None = None, other_names: Mapping[str, str] = {}, **options: Any
) -> Any:
    """`tyro.cli`, with its panel about a mistake cut down to the cause and the suggestion."""
    options.setdefault("description", sys.modules["__main__"].__doc__)
    style = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff)
    try:
        with redirect_stderr(io.StringIO()) as panel:
            return tyro.cli(spec, args=args, config=style, registry=_types, **options)
    except SystemExit as stop:
        if not stop.code:
            raise
    raise UserError(flag_errors.shorten(panel.getvalue(), other_names))


def report(result: Any, as_text: Callable[[Any], str], as_json: bool) -> None:
    print(json.dumps(result, indent=2) if as_json else terminal.printable(as_text(result)))


def print_rows(rows: Iterable[dict[str, object]], as_json: bool) -> None:
    """As they come: a CSV, or a line of JSON for each."""
    for index, row in enumerate(rows):
        if as_json:
            print(json.dumps(row))
        else:
            header = "" if index else csv_line(row)
            sys.stdout.write(terminal.printable(header + csv_line(row.values())))


@contextmanager
def plain_errors() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a redirected CSV is the same in every locale
    exceptions_in_a_notebook = BaseException if terminal.in_notebook() else ()
    try:
        with memory_explained("Close other programs, or use a smaller --image-size."):
            yield
    except exceptions_in_a_notebook:  # where an exit would only confuse
        raise
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        if isinstance(error, OSError) and _came_through_users_code(error):
            raise
        terminal.say(f"Error: {error}")
        sys.exit(2)
    except Interrupted as stop:
        sys.exit(128 + stop.signal)
    except KeyboardInterrupt:
        sys.exit(130)


def _came_through_users_code(error: Exception) -> bool:
    """Whether we called a function of the user's, such as a model or `on_epoch`, that raised it."""
    ours = str(Path(__file__).parents[1])
    libraries = ours, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))
    names = [frame.filename for frame in traceback.extract_tb(error.__traceback__)][1:]
    called = dropwhile(lambda name: not name.startswith(ours), names)
    return any(name.endswith(".py") and not name.startswith(libraries) for name in called)
