"""The decoded copy of a source: raw uint8 pixels beside a JSON index."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np
import PIL
import pillow_heif

from imgcls_jax.data.dataset import UNLABELLED, Dataset, PixelFile
from imgcls_jax.data.decode import (
    Decoded,
    Shape,
    Size,
    choose_bits,
    choose_shape,
    decode_all,
    first_shapes,
)
from imgcls_jax.data.identity import group_together, kinship
from imgcls_jax.data.image import UnknownDepth
from imgcls_jax.data.source import DENIED, Problem, Source, list_problems, name_classes, set_aside
from imgcls_jax.errors import UserError
from imgcls_jax.options import Fit, ReadOptions
from imgcls_jax.runtime import files, terminal

SHAPES = "shapes.json"
VERSION = 5  # raise it whenever a reader would now give other pixels, labels or problems


def cached(
    name: str,
    source: Source,
    reading: ReadOptions,
    size: Size,
    bits: int | None = None,
    fit: Fit = "stretch",
) -> Dataset:
    """`bits` is the depth of any 16-bit files. Without it, the data's own is found."""
    home = files.private_cache("decoded", name, replace(reading, skip_bad=False))
    current = home / files.stamp_of(source.files, VERSION, PIL.__version__, pillow_heif.__version__)

    def at(shape: Shape) -> Dataset:
        decoded = partial(_decoded, current, name, source, shape, fit)
        if not (current / "bits.json").exists():
            with suppress(UnknownDepth):  # most data has no 16-bit file, and is read only once
                return decoded(None)
        own_bits = _remembered(current / "bits.json", lambda: choose_bits(source.read()))
        return decoded(bits or own_bits)

    if isinstance(size, tuple) and len(size) == 3:
        return at(size)
    side, sides = (size[0], size) if isinstance(size, tuple) else (size, ())

    def suited_to(shapes: list[Shape]) -> Shape:
        chosen = choose_shape(shapes, side)
        return cast(Shape, (*(sides or chosen[:2]), chosen[2]))

    # The first images nearly always tell the shape. Decoding finds out whether they did.
    if not (current / SHAPES).exists():
        dataset = at(shape := suited_to(first_shapes(source.read())))
        if shape == suited_to(files.read_json(current / SHAPES)):
            return dataset
    return at(suited_to(files.read_json(current / SHAPES)))


def _decoded(
    current: Path, name: str, source: Source, shape: Shape, fit: Fit, bits: int | None
) -> Dataset:
    # :d takes only integers, so a stored shape cannot name another folder for us to delete.
    folder = current / "{:d}x{:d}x{:d}x{:d}x{:d}".format(
        *shape, bits or 0, get_args(Fit).index(fit)
    )
    if not _is_whole(folder):
        with files.lock_directory(current):  # of processes that start together, one decodes
            # Listed first: a machine that our lock does not reach may finish `folder` at any time.
            existing = {*current.parent.glob("*"), *current.glob(folder.name)} - {current}
            if not _is_whole(folder):
                for outdated in existing:
                    shutil.rmtree(outdated, ignore_errors=True)
                with files.built_once(folder) as draft:
                    shapes = _write(
                        draft, decode_all(source.read(), shape, bits, fit), source, name
                    )
                    files.write_json(current / SHAPES, shapes)
    return _open(folder, name, shape, bits)


def _remembered(note: Path, find: Callable[[], Any]) -> Any:
    if not note.exists():
        found = find()
        with files.lock_directory(note.parent):
            files.write_json(note, found)
    return files.read_json(note)


def _write(
    folder: Path, items: Iterable[Decoded | Problem], source: Source, name: str
) -> list[Shape]:
    """Returns enough of the images' own shapes for `choose_shape`."""
    folder.mkdir(mode=0o700)  # these are copies of images that may be private
    rows: list[tuple] = []
    problems: list[Problem] = []
    names: dict[int | str, str | None] = {}
    whys: set[str] = set()
    shapes: set[Shape] = set()
    remarks: Counter[str | None] = Counter()
    with (folder / "pixels.u8").open("wb") as file, terminal.progress() as bar:
        for item in set_aside(items, problems):
            example = item.example
            if example.label is None:
                whys.add(example.why_unlabelled)
            elif names.get(example.label) is None:
                names[example.label] = example.label_name
            elif example.label_name not in (None, names[example.label]):
                reason = (
                    f"calls label {example.label} {example.label_name}, "
                    f"where others call it {names[example.label]}"
                )
                problems.append(Problem(example.id, reason, example.split))
                continue
            file.write(item.pixels)
            rows.append((example.id, item.identity, kinship(example), example.label, example.split))
            remarks[item.remark] += 1
            shapes.add(item.own_shape)
            if len(rows) % 256 == 0:
                bar(len(rows), f"decoding {name}: {len(rows):,} images")
        size = file.tell()
    if not rows:
        raise UserError(f"{name} has no image that can be read.{list_problems(problems)}")
    class_of = name_classes(names)
    class_names = list(dict.fromkeys(class_of.values()))
    places = {class_name: place for place, class_name in enumerate(class_names)}
    ids, identities, kin, labels, splits = zip(*rows, strict=True)
    groups = group_together(identities, kin)
    index = {
        "class_names": class_names,
        "ids": ids,
        "digests": [identity.digest for identity in identities],
        # Most are the same as the column before, and a shorter index opens sooner.
        "pictures": {i: x.picture for i, x in enumerate(identities) if x.picture != x.digest},
        "groups": {i: x for i, x in enumerate(groups) if x != identities[i].picture},
        "labels": [UNLABELLED if label is None else places[class_of[label]] for label in labels],
        "splits": splits,
        "problems": problems,
        "why_unlabelled": ", or ".join(sorted(whys)[:3]),
        "doubt": source.doubt(),
        "how": source.how(),
        "remarks": {remark: count for remark, count in remarks.items() if remark},
    }
    files.write_json(folder / "index.json", index, indent=None)
    denied = {problem.id for problem in problems if problem.reason == DENIED}
    examples = set_aside(source.read() if denied else (), [])
    paths = [str(example.image) for example in examples if example.id in denied]
    files.write_json(folder / "checks.json", {"size": size, "denied": paths})
    return [min(shapes), max(shapes), max(shapes, key=lambda shape: shape[2])]


def _open(folder: Path, name: str, shape: Shape, bits: int | None) -> Dataset:
    def changed(column: np.ndarray, changes: dict[str, str]) -> np.ndarray:
        column = column.copy()
        column[list(map(int, changes))] = list(changes.values())
        return column

    index = files.read_json(folder / "index.json")
    digests = np.array(index["digests"])
    pictures = changed(digests, index["pictures"])
    return Dataset(
        name=name,
        class_names=tuple(index["class_names"]),
        pixels=PixelFile(folder / "pixels.u8", shape),
        rows=np.arange(len(index["ids"])),
        labels=np.array(index["labels"], np.int32),
        ids=np.array(index["ids"], object),
        digests=digests,
        pictures=pictures,
        groups=changed(pictures, index["groups"]),
        splits=np.array(index["splits"], "U10"),
        problems=tuple(Problem(*problem) for problem in index["problems"]),
        why_unlabelled=index["why_unlabelled"],
        doubt=index["doubt"],
        how=index["how"],
        remarks=index["remarks"],
        bits=bits,
    )


def _is_whole(folder: Path) -> bool:
    """Cache cleaners and full disks leave parts of a folder behind, and permissions get mended."""
    try:
        checks = files.read_json(folder / "checks.json")
        has_pixels = (folder / "pixels.u8").stat().st_size == checks["size"]
    except (OSError, UserError):
        return False
    is_mended = any(os.access(path, os.R_OK, effective_ids=True) for path in checks["denied"])
    has_notes = (folder / "index.json").exists() and (folder.parent / SHAPES).exists()
    return has_pixels and has_notes and not is_mended
