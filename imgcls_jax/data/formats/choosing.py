"""Which of a folder's text files is the table of its labels."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from imgcls_jax.data.formats import label_table, parquet
from imgcls_jax.data.formats.locating import Nearby, NoImages, side_of_folders
from imgcls_jax.data.formats.table import SUFFIXES, is_submission, split_of_table
from imgcls_jax.data.source import Source, set_aside
from imgcls_jax.data.split_names import HELD_OUT, split_in, words_in
from imgcls_jax.errors import UserError, some_of
from imgcls_jax.options import ReadOptions

_PREDICTIONS = ["id", "label", "confidence"]  # what `imgcls predict` prints


def choose_table(
    root: Path, lists: Sequence[Path], reading: ReadOptions, *, guess: bool = True
) -> Source | None:
    """The one that lists images with classes, and has the columns that flags name.

    A train.csv goes before others, and brings its val.csv and test.csv along.
    """
    nearby = Nearby(root)
    tables = [x for x in lists if x.suffix.lower() in SUFFIXES or parquet.is_parquet(x)]
    tables = sorted((x for x in tables if not is_submission(x)), key=_rank)
    for _, equals in groupby(tables, _rank):
        found = list(_with_classes(equals, reading, nearby, guess))
        found = [listed for listed in found if not _has_only_test_images(listed, nearby)]
        if len(found) > 1:
            paths = some_of(listed.meaning.table.path for listed in found)
            raise UserError(f"{paths} could each be the table of labels. Give one as the data.")
        if found:
            return label_table.source_of(found[0], reading, nearby)
    return None


def held_out_labels(root: Path, lists: Sequence[Path]) -> dict[Path, dict[Path, str]]:
    """Of each file, by table, where a test.csv or val.csv has those of a flat folder."""
    held_out = (x for x in lists if split_in(x.stem) in HELD_OUT)
    tables = (x for x in held_out if label_table.telling_words(x.name) == ["csv"])
    return {
        listed.meaning.table.path: {
            x.image: str(x.label)
            for x in set_aside(listed.items, [])
            if isinstance(x.image, Path) and x.label
        }
        for listed in _with_classes(tables, ReadOptions(), Nearby(root), guess=True)
    }


def _rank(path: Path) -> tuple[int, int]:
    side, is_plain = split_of_table(path), words_in(path.stem) == ["train"]
    return 0 if is_plain else 1 if side == "train" else 3 if side else 2, len(path.parts)


def _has_only_test_images(listed: label_table.Listed, nearby: Nearby) -> bool:
    """Where there are training images too. Its labels may be someone's predictions."""

    def sides(paths: Iterable[Path]) -> set[str | None]:
        return {side_of_folders(nearby.folders_of(path)) for path in paths}

    return sides(listed.files()) == {"test"} and "train" in sides(nearby.paths)


def _with_classes(
    paths: Iterator[Path], reading: ReadOptions, nearby: Nearby, guess: bool
) -> Iterator[label_table.Listed]:
    key = reading.label_key or reading.group_key or reading.split_column
    for path in paths:
        try:
            listed = label_table.read_listed(path, reading, nearby, guess)
        except UserError as error:
            if isinstance(error, NoImages) or path.suffix.lower() == ".txt":  # such as a README
                continue
            raise
        table, labels = listed.meaning.table, listed.meaning.labels
        if key and (place := table.find(key)) is not None:
            is_wanted = len(set(table.column(place))) > 1
        else:
            is_wanted = guess and (listed.has_classes() or bool(labels.doubt))
        if is_wanted and listed.has_images() and table.header[:3] != _PREDICTIONS:
            yield listed
