"""A mistake on the command line, in two lines.

tyro has no hook for its errors: it prints a panel of many lines, and exits. So its text is cut
down here. If tyro changes the panel, only this file and its tests need to follow.
"""

import re
from collections.abc import Mapping

# What other programs call an experiment's flags. They are too unlike ours for tyro to suggest them.
OTHER_NAMES = {
    "--lr": "--learning-rate",
    "--bs": "--batch-size",
    "--dataset": "--data",
    "--data-dir": "--data",
    "--imgsz": "--image-size",
    "--output": "--out",
    "--output-dir": "--out",
    "--amp": "--precision",
}


def shorten(panel: str, other_names: Mapping[str, str]) -> str:
    """The cause, and a suggestion if there is one."""
    text = re.sub(r"\x1b\[[\d;]*m|[│|]( |$)|(?<= )[│|]$", "", panel, flags=re.M)
    sections = re.split(r"Got errors.*|[─-]{9,}", text.partition("\n")[2])
    cause, *others = (" ".join(part.split()) for part in sections if part.strip())
    hints = [part for part in others if part.startswith(("Perhaps", "Available"))]
    meant = [other_names[x] for x in re.findall(r"--[\w-]+", cause) if x in other_names]
    hints = [f"Perhaps you meant: {flag}" for flag in meant] + hints
    hint = re.sub(r"(Perhaps you meant: \S+).*", r"\1", hints[0]) + ". " if hints else ""
    return f"{cause.replace('Error parsing', 'bad')}\n{hint}See --help."
