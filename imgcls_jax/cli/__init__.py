"""The command line. Each command imports what it needs, so that --help is instant."""

import sys

from imgcls_jax.cli.commands import (
    Audit,
    Compare,
    Embed,
    Evaluate,
    Explain,
    Export,
    Inspect,
    Pack,
    Predict,
    Train,
)
from imgcls_jax.cli.output import parse, plain_errors

COMMANDS = Train | Evaluate | Predict | Explain | Embed | Compare | Export | Inspect | Audit | Pack


def imgcls(args: list[str] | None = None) -> None:
    about = "Train on your images; score, compare and use saved runs; look at, audit and pack data."
    given = sys.argv[1:] if args is None else args
    with plain_errors():
        if given == ["--version"]:
            from importlib.metadata import version

            print("imgcls-jax", version("imgcls-jax"))
        elif given[:1] == ["train"]:  # its flags are an experiment's, which take JAX to describe
            from imgcls_jax.cli.train import train

            train(given[1:])
        else:
            parse(COMMANDS, args, prog="imgcls", description=about).execute()
