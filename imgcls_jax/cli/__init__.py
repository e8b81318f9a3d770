"""The command line. Each command imports what it needs, so that --help is instant."""

import tyro

from imgcls_jax.cli import commands
from imgcls_jax.cli.output import FLAG_STYLE, plain_errors


def imgcls(args: list[str] | None = None) -> None:
    choices = (commands.evaluate, commands.predict, commands.inspect, commands.pack)
    with plain_errors():
        tyro.extras.subcommand_cli_from_dict(
            {command.__name__: command for command in choices},  # type: ignore[misc]
            prog="imgcls",
            description="Score and use saved runs; look at and pack image data.",
            args=args,
            config=FLAG_STYLE,
        )
