"""The command line. Each command imports what it needs, so that --help is instant."""

from imgcls_jax.cli.commands import Evaluate, Inspect, Pack, Predict
from imgcls_jax.cli.output import parse, plain_errors


def imgcls(args: list[str] | None = None) -> None:
    about = "Score and use saved runs; look at and pack image data."
    with plain_errors():
        parse(Evaluate | Predict | Inspect | Pack, args, prog="imgcls", description=about).execute()
