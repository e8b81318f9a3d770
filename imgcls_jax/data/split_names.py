"""Which split a name speaks of: a file's, a folder's, an array's or a cell's."""

import re
from collections.abc import Sequence
from functools import lru_cache

HELD_OUT = ("validation", "test")
_SPLIT_WORDS = {
    "train": "train|training|trainval",
    "validation": "val|valid|validation|dev|eval|evaluation",
    "test": "test|testing|holdout|heldout",
}
_FILLERS = "set|data|dataset|images?|imgs?|files|split|list|public|private"


def splits_of_files(names: Sequence[str]) -> list[str]:
    """By their names or folders. A lone "validation" file is simply the data."""
    splits = [split_in(name) or "train" for name in names]
    return splits if len(set(splits)) > 1 else ["train"] * len(names)


def split_in(name: str) -> str | None:
    """The split that a name such as val, x_train or testset.tfrecord speaks of; the last counts."""
    for word in reversed(words_in(name)):
        for split, spellings in _SPLIT_WORDS.items():
            if re.fullmatch(f"({spellings})({_FILLERS})?", word):
                return split
    return None


@lru_cache(2**12)
def split_named(name: str) -> str | None:
    """`split_in`, for a name that says nothing else: "Test set", but not "test tube"."""
    others = [word for word in words_in(name) if not split_in(word)]
    return split_in(name) if all(re.fullmatch(_FILLERS, word) for word in others) else None


def words_in(name: str) -> list[str]:
    """In lower case, also from TrainImages. Digits and signs only separate them."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[a-z]+|[^\W\d_a-z]+", re.sub(r"(hold|held)[\W_]out", r"\1out", spaced))
