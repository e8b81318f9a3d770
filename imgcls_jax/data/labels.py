"""Labels that are not classes: marks for a missing one, several in one cell, and misspellings."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import replace

from imgcls_jax.data.dataset import Dataset
from imgcls_jax.errors import some_of

_MARKS = re.compile(
    r"#?n/?a|n\.a\.?|<na>|nan|nat|\(?null\)?|\\n|undefined|unlabell?ed|\(blank\)|(?-i:None)|[-?.–—]+",  # noqa: RUF001
    re.I,
)
_BETWEEN_LABELS = re.compile(r"""[\s,;|+&/\[\](){}'"]+""")


def missing_marks(names: Collection[str]) -> list[str]:
    """Those of `names` that stand for no label, as pandas, R and databases write that."""
    marks = [name for name in names if _MARKS.fullmatch(name)]
    others = [name for name in names if name not in marks]
    numbers = [int(name) for name in others if re.fullmatch(r"-?\d{1,18}", name)]
    if others and len(numbers) == len(others):  # -1, 0 and 1 can be classes, but not with a 2
        return marks + ["-1"] * (min(numbers) == -1 and max(numbers) >= 2 and "-1" in others)

    def looks_like_a_class(mark: str) -> bool:
        if mark == "None":  # beside Mild and Severe
            return all(name.istitle() for name in others)
        # NA beside EU and AS, or ? among the letters
        alike = [x for x in others if len(x) == len(mark) and x.isupper() >= mark.isupper()]
        return len(mark) <= 2 and 2 * len(alike) > len(others)

    return [mark for mark in marks if not others or not looks_like_a_class(mark)]


def without_marks(dataset: Dataset) -> Dataset:
    """Images with such a mark become unlabelled."""
    if not (marks := missing_marks(dataset.class_names)):
        return dataset
    kept = tuple(name for name in dataset.class_names if name not in marks)
    why = f"is marked {' or '.join(marks)}, which means no label; if that is a class, rename it"
    why = ", or ".join(filter(None, (dataset.why_unlabelled, why)))
    return replace(dataset.renumbered(kept), why_unlabelled=why)


def doubt_of_several(labels: Collection[str]) -> str | None:
    """A cell such as "cat dog". A name of several words, such as "red fox", is one class."""
    parts = {x: frozenset(filter(None, _BETWEEN_LABELS.split(x))) for x in sorted(labels)}
    known = set(parts.values())
    long = {label: words for label, words in parts.items() if len(words) > 1}
    several = [
        label
        for label, words in long.items()
        if all(frozenset([word]) in known for word in words)
        or re.search(r"^\[.*,.*\]$|\S[|;]", label)
    ]
    # Where tags seldom stand alone, most labels are another with one more tag.
    extended = [x for x, words in long.items() if any(words - {word} in known for word in words)]
    if not several and not (len(extended) >= 3 and 2 * len(extended) >= len(labels)):
        return None
    return (
        f"Some images have several labels, such as {some_of(map(repr, several or extended), 2)}. "
        "Multi-label data is not supported: give each image one label. If such a name is one "
        "class, join its words with underscores."
    )


def doubt_of_spelling(labels: Collection[str]) -> str | None:
    spellings: dict[str, str] = {}
    for label in sorted(labels):
        loosely = " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())
        other = spellings.setdefault(loosely, label)
        if other != label and len(label) > 1:  # "A" and "a" are different classes of letter
            return (
                f"There are the labels {other!r} and {label!r}. Spell them alike if they are one "
                "class, or more differently if they are two."
            )
    return None
