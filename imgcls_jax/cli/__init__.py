"""The command line. Each command imports what it needs, so that --help is instant."""

from imgcls_jax.cli.commands import Audit, Compare, Evaluate, Export, Inspect, Pack, Predict
from imgcls_jax.cli.output import parse, plain_errors


def imgcls(args: list[str] | None = None) -> None:
    about = "Score, compare and use saved runs; look at, audit and pack image data."
    commands = Evaluate | Predict | Compare | Export | Inspect | Audit | Pack
    with plain_errors():
        parse(commands, args, prog="imgcls", description=about).execute()
