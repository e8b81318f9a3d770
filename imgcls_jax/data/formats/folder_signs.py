"""Signs that a data set's folders are not its classes, or that not all its pictures are samples."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice

from imgcls_jax.data.split_names import HELD_OUT, split_named, words_in
from imgcls_jax.data.walking import without_extension
from imgcls_jax.errors import some_of

Place = tuple[str, ...]  # an image's class folder, its subfolders and its file's name

_PART = re.compile(
    r"(.*[\W_])?(part|batch|shard|chunk|images|imgs|folder|k?fold|disc)[\W_]*\d+", re.I
)
_SAMPLES = {"image", "images", "img", "imgs", "jpegimages", "rgb"}
_COMPANIONS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "seg", "segmentation"),
    *("segmentations", "outline", "outlines", "trimap", "trimaps", "gt", "groundtruth", "depth"),
    *("thumb", "thumbs", "thumbnail", "thumbnails", "preview", "previews"),
}
_LIST_FOLDERS = re.compile(
    r"meta(data)?|labels?|annotations?|.*splits?|(image)?(lists?|sets)|csvs?|tables", re.I
)
_ARE_CLASSES = "If the top folders are the classes after all, add --class-level 1."


def are_parts(tops: Iterable[str]) -> bool:
    """Such as part_1 and part_2."""
    return sum(bool(_PART.fullmatch(top)) for top in tops) > 1


def doubt_of_classes(places: Sequence[Place]) -> str | None:
    """Why the first folder of each place may not be a class."""
    inside: dict[str, set[str]] = defaultdict(set)
    stems: dict[str, set[str]] = defaultdict(set)
    for top, *folders, name in places:
        inside[top].update(folders)
        stems[top].add(without_extension(name))
    tops = sorted(inside)
    for top in tops:
        if len(repeated := inside[top] & inside.keys() - {top}) > 1:
            return (
                f"The folder {top} has {some_of(sorted(repeated))} in it again, so it looks like a "
                f"copy of the data, and not a class. Move it away. {_ARE_CLASSES}"
            )
    shared = Counter(name for names in inside.values() for name in names if not _is_kind(name))
    common = sorted(name for name, count in shared.items() if count > 1)
    sharing = [top for top in tops if sum(shared[name] > 1 for name in inside[top]) > 1]
    if len(sharing) > 1 and 2 * len(common) >= len(shared):
        return (
            f"The folders {some_of(sharing)} have the same subfolders: {some_of(common)}. If they "
            "are splits, call them train, val and test. If they are parts, whose subfolders are "
            f"the classes, add --class-level 2. {_ARE_CLASSES}"
        )
    if held := [top for top in tops if split_named(top) in HELD_OUT]:
        return (
            f"The folder {held[0]} is named like a split, but stands among the classes. Move the "
            f"classes into a folder train, or {held[0]} away. {_ARE_CLASSES}"
        )
    if are_parts(tops):
        return f"The folders {some_of(tops)} look like parts of a download. {_ARE_CLASSES}"
    if twice := _with_the_same_names(stems):
        return (
            f"The folder {twice[0]} looks like no class, but like copies or companions of the "
            f"images in {some_of(twice[1:])}. Give only the folder of class folders. {_ARE_CLASSES}"
        )
    return None


def _is_kind(folder: str) -> bool:
    return "".join(words_in(folder)) in _SAMPLES | _COMPANIONS


def _with_the_same_names(stems: dict[str, set[str]]) -> list[str]:
    """A folder that repeats others' file names, and those others. Counting from 0 is no sign."""
    kinds = [top for top in stems if _is_kind(top)]
    if len(kinds) > 1:
        return sorted(kinds, key=lambda top: top.lower() in _SAMPLES)
    uses = Counter(stem for names in stems.values() for stem in names)
    for top in sorted(stems, key=lambda top: -len(stems[top]))[:2]:
        paired = {stem for stem in stems[top] if uses[stem] == 2}
        others = [x for x in stems if x != top and 2 * len(stems[x] & paired) > len(stems[x])]
        forms = {re.sub(r"\d+", "", stem) for stem in paired}
        is_telling = len(others) > 1 or len(forms) > 2 or any(x.lower() in _SAMPLES for x in stems)
        if others and is_telling and len(paired) >= max(4, 0.8 * len(stems[top])):
            return [top, *others]
    return []


def doubt_of_companions(places: Sequence[Place]) -> str | None:
    """Masks or thumbnails within the classes: x_mask.png or masks/x.png, beside x.jpg."""
    originals: dict[tuple[str, str], Place] = {}
    for place in sorted(
        places, key=lambda place: (_is_in_companions(place), place[-1].endswith("png"))
    ):
        originals.setdefault((place[0], without_extension(place[-1])), place)

    def original_of(place: Place) -> Place | None:
        stem = without_extension(place[-1])
        same = originals[place[0], stem]
        if same != place and (_is_in_companions(place) or same[:-1] == place[:-1]):
            return same
        base, _, suffix = re.sub(r"[-. ](?=[A-Za-z]+$)", "_", stem).rpartition("_")
        prefix, _, rest = stem.partition("_")
        if prefix.lower() in _COMPANIONS:
            return originals.get((place[0], rest))
        is_word = suffix.isalpha() and suffix.lower() != "copy"
        return originals.get((place[0], base)) if is_word else None

    pairs = ((place, original_of(place)) for place in places)
    enough = max(2, len(places) // 5)
    found = list(islice(((x, original) for x, original in pairs if original), enough))
    if len(found) < enough:
        return None
    companion, original = map("/".join, found[0])
    return (
        f"Many pictures belong to another, as {companion} does to {original}. Masks, thumbnails "
        "and other versions are not samples: move them away, or give a quoted pattern that fits "
        "only the samples. If all are samples after all, add --class-level 1."
    )


def _is_in_companions(place: Place) -> bool:
    return any(map(holds_companions, place[1:-1]))


@lru_cache(2**12)
def holds_companions(folder: str) -> bool:
    """By its name, such as masks or thumbnails."""
    return "".join(words_in(folder)) in _COMPANIONS


def holds_samples(folder: str) -> bool:
    """By its name, such as images or train_imgs."""
    words = {word for word in words_in(folder) if not split_named(word)}
    return bool(words) and words <= _SAMPLES


def holds_lists(folder: str) -> bool:
    """By its name, such as annotations or meta."""
    return bool(_LIST_FOLDERS.fullmatch(folder))
