"""A mistake on the command line, in two lines.

tyro has no hook for its errors: it prints a panel of many lines, and exits. So its text is cut
down here. If tyro changes the panel, only this file and its tests need to follow.
"""

import re


def shorten(panel: str) -> str:
    """The cause, and tyro's suggestion if it has one."""
    text = re.sub(r"\x1b\[[\d;]*m|[│|]( |$)|(?<= )[│|]$", "", panel, flags=re.M)
    sections = re.split(r"Got errors.*|[─-]{9,}", text.partition("\n")[2])
    cause, *others = (" ".join(part.split()) for part in sections if part.strip())
    hints = [part for part in others if part.startswith(("Perhaps", "Available"))]
    hint = re.sub(r"(Perhaps you meant: \S+).*", r"\1", hints[0]) + ". " if hints else ""
    return f"{cause.replace('Error parsing', 'bad')}\n{hint}See --help."
