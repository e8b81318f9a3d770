"""A folder of class folders, with or without train/, val/ and test/ above or inside them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, cast

from imgcls_jax.data.formats import folder_signs, listings
from imgcls_jax.data.labels import doubt_of_spelling
from imgcls_jax.data.source import Example, Problem, Source, set_aside
from imgcls_jax.data.split_names import split_in, split_named
from imgcls_jax.data.walking import names_below
from imgcls_jax.errors import some_of
from imgcls_jax.options import ReadOptions

Folder = tuple[str, ...]


class Meaning(NamedTuple):
    place: Folder  # from the class folder down, and empty if there is none
    split: str = "train"
    why_unlabelled: str = "is not in a class folder, and no table gives its label"


def source(
    root: Path,
    paths: list[Path],
    lists: Sequence[Path],
    reading: ReadOptions,
    held_out_labels: Callable[[], dict[Path, dict[Path, str]]] = dict,
) -> Source:
    """`lists` are the text files in and beside it. Some may label a flat test/ or val/."""

    @cache
    def interpreted() -> tuple[list[Example | Problem], str | None, str]:
        items, places, wrapper = _by_folders(root, paths, reading.class_level or 1)
        tops = {place[0] for place in places}
        loose = {
            paths[place]: place
            for place, x in enumerate(items)
            if isinstance(x, Example) and x.label is None and x.split != "train"
        }
        tables = {
            x: labels
            for x, labels in (held_out_labels() if loose else {}).items()
            if labels.keys() & loose
        }
        for labels in tables.values():
            for path in labels.keys() & loose:
                items[loose[path]] = cast(Example, items[loose[path]])._replace(label=labels[path])
        others = [x for x in lists if x not in tables]
        doubt = _doubt_of_keys(reading)
        if not reading.class_level:
            are_parts = folder_signs.are_parts(tops) or len(tops) < 2
            doubt = (
                doubt
                or listings.doubt_of_other_labels(items, others, are_parts)
                or folder_signs.doubt_of_companions(places)
                or folder_signs.doubt_of_classes(places)
            )
        split_lists = [] if reading.ignores_splits else others
        items, unclear, used = listings.with_listed_splits(items, split_lists)
        how = "class folders" + f", inside {'/'.join(wrapper)}" * bool(wrapper)
        how += f"; splits from {some_of(used)}" * bool(used)
        how += f"; held-out labels from {some_of(x.name for x in tables)}" * bool(tables)
        return items, doubt or unclear or doubt_of_spelling(tops), how

    return Source(
        [*paths, *lists],
        read=lambda: iter(interpreted()[0]),
        doubt=lambda: interpreted()[1],
        how=lambda: interpreted()[2],
    )


def has_classes(root: Path, paths: list[Path]) -> bool:
    """Whether its folders could be classes, whatever a table says."""
    places = _by_folders(root, paths, 1)[1]
    tops = {place[0] for place in places}
    is_plain = any(top.lower() == "images" for top in tops)
    return len(tops) > 1 and not is_plain and not folder_signs.doubt_of_classes(places)


def _by_folders(
    root: Path, paths: list[Path], class_level: int
) -> tuple[list[Example | Problem], list[folder_signs.Place], Folder]:
    names = names_below(root, paths)
    folders = [tuple(name.split("/")[:-1]) for name in names]
    if wrapper := _wrapper(folders):
        folders = [folder[len(wrapper) :] for folder in folders]
    meanings = _interpret(set(folders), class_level)
    items: list[Example | Problem] = []
    places = []
    for path, name, folder in zip(paths, names, folders, strict=True):
        place, split, why = meanings[folder]
        items.append(Example(name, path, place[0] if place else None, split, why_unlabelled=why))
        places += [(*place, name.rpartition("/")[2])] if place else []
    return items, places, wrapper


def _wrapper(folders: list[Folder]) -> Folder:
    """The folders that hold all the others, as when a download unpacks into one too many."""
    levels = zip(*(set(folders) - {()}), strict=False)
    shared = takewhile(lambda names: len(set(names)) == 1 and not split_named(names[0]), levels)
    wrapper = tuple(names[0] for names in shared)
    return wrapper if 2 * sum(len(x) > len(wrapper) for x in folders) > len(folders) else ()


def labelled(root: Path, listed: Source, reading: ReadOptions) -> Source:
    """A table that has groups or splits but no labels takes those from its images' folders."""
    items = list(listed.read())
    examples = [item for item in items if isinstance(item, Example)]
    paths = [
        x.image for x in examples if isinstance(x.image, Path) and x.image.is_relative_to(root)
    ]
    if any(example.label for example in examples) or len(paths) < len(examples):
        return listed
    plain = source(root, paths, [], ReadOptions(class_level=reading.class_level))
    merged: list[Example | Problem] = [item for item in items if isinstance(item, Problem)]
    for example, by_folder in zip(examples, set_aside(plain.read(), []), strict=True):
        split = by_folder.split if example.split == "train" else example.split
        merged.append(by_folder._replace(split=split, group=example.group))
    return Source(
        listed.files,
        read=lambda: iter(merged),
        doubt=lambda: listed.doubt() or plain.doubt(),
        how=lambda: f"{plain.how()} and {listed.how()}",
    )


def _doubt_of_keys(reading: ReadOptions) -> str | None:
    key = reading.group_key or reading.split_column
    return key and f"It has no table that lists its images with a column called {key}."


def _interpret(folders: set[Folder], class_level: int) -> dict[Folder, Meaning]:
    level = _level_of_splits(folders)
    if isinstance(level, str):
        why = f"is in a layout where {level} could be a class or a split; rename the folders"
        return dict.fromkeys(folders, Meaning((), "train", why))

    def meaning(folder: Folder) -> Meaning:
        split: str | None = "train"
        if level is not None and folder:
            # An archive that was unpacked into a folder of its own name repeats that name.
            # But train/train/ with images directly in it is a class, as in CIFAR-100.
            name, *below = folder[level:] or ("",)
            repeats = below[:1] == [name] and (len(below) > 1 or split_in(name) != "train")
            split = split_in(folder[level]) if len(folder) > level else None
            folder = folder[:level] + folder[level + 1 + repeats :]
        if split is None:
            return Meaning((), "train", "is outside the train, val and test folders")
        return Meaning(folder[class_level - 1 :], split)

    return {folder: meaning(folder) for folder in folders}


def _level_of_splits(folders: set[Folder]) -> int | str | None:
    """How deep the folders train and test lie, if there are any; or a name that is ambiguous."""
    tops = {folder[0] for folder in folders if folder}
    nested = {folder[0] for folder in folders if len(folder) > 1}
    splits = {top for top in tops if split_in(top)}
    inner = _level_within_classes(folders)
    # freight_train and passenger_train are classes. train_a and train_b would share their classes.
    subfolders = {folder[:2] for folder in folders if len(folder) > 1}
    share_none = len({name for _, name in subfolders}) == len(subfolders)
    if (
        len(tops) > 1
        and share_none
        and all(split_in(x) == "train" and not split_named(x) for x in tops)
    ):
        return inner
    # A class may be called "train" or "test tube", but has images directly in it, and neighbours.
    if (nested & splits or tops == splits) and (inner is None or tops == splits):
        return splits.pop() if len(splits) == 1 and nested - splits else 0
    return inner


def _level_within_classes(folders: set[Folder]) -> int | None:
    """Where one folder has both a split for training and one that is held out."""
    sides: dict[Folder, set[str | None]] = defaultdict(set)
    for folder in folders:
        for level in range(1, len(folder)):
            sides[folder[:level]].add(split_named(folder[level]))
    return min((len(x) for x, found in sides.items() if len(found - {None}) > 1), default=None)
