"""What all commands share: results on standard output, mistakes without a traceback."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tyro

from imgcls_jax import terminal
from imgcls_jax.errors import UserError

FLAG_STYLE: Any = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff)


def report(result: Any, as_text: Callable[[Any], str], as_json: bool) -> None:
    print(json.dumps(result, indent=2) if as_json else terminal.printable(as_text(result)))


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        terminal.say(f"Error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
