"""Which installed font has a letter, and what to install if none does."""

import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from matplotlib import font_manager, ft2font

DEFAULT_FONT = "DejaVu Sans"


@cache
def font_for(letter: str) -> str | None:
    if letter == "\n":
        return DEFAULT_FONT
    for afresh in (False, True):
        for name, path in _installed_fonts(afresh).items():
            if ord(letter) in _letters_of(path):
                return name
    return None


def advice(texts: Iterable[str]) -> str:
    """Which font to install, or nothing if every letter of `texts` can be drawn."""
    missing = {
        letter for text in texts for letter in text if letter.isalpha() and not font_for(letter)
    }
    are_wide = {unicodedata.east_asian_width(letter) in "WF" for letter in missing}
    fonts = [
        ("Noto Sans CJK", "fonts-noto-cjk") if x else ("Noto Sans", "fonts-noto-core")
        for x in sorted(are_wide)
    ]
    return (
        "No installed font has the letters of some names, so figures cannot show them. Install "
        f"{' and '.join(font for font, _ in fonts)}. On Debian, Ubuntu or Colab, that is: "
        f"sudo apt install {' '.join(package for _, package in fonts)}"
    ) * bool(fonts)


@cache
def _installed_fonts(afresh: bool) -> dict[str, str]:
    """The file of each regular face, the default font first.

    matplotlib keeps for ever the list that it made on its first use. `afresh` adds later fonts.
    """
    manager = font_manager.fontManager
    if afresh:
        for path in sorted({*font_manager.findSystemFonts()} - {x.fname for x in manager.ttflist}):
            with suppress(OSError, RuntimeError):  # such as a font of bitmaps
                manager.addfont(path)
    fonts = [x for x in manager.ttflist if (x.weight, x.style) == (400, "normal")]
    fonts.sort(key=lambda font: (font.name != DEFAULT_FONT, "Sans" not in font.name, font.name))
    # "Last Resort" has a placeholder box for every letter.
    return {font.name: font.fname for font in fonts if not font.name.startswith("Last Resort")}


@cache
def _letters_of(path: str) -> frozenset[int]:
    try:
        return frozenset(ft2font.FT2Font(path).get_charmap())
    except (OSError, RuntimeError):  # removed since matplotlib listed it
        return frozenset()
