"""The decoded copy of a source: raw uint8 pixels beside a JSON index."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import pillow_heif

from imgcls_jax import files, terminal
from imgcls_jax.data.dataset import UNLABELLED, Dataset, PixelFile
from imgcls_jax.data.decode import Decoded, Shape, choose_shape, decode_all
from imgcls_jax.data.source import Problem, Source, list_problems, name_classes, set_aside
from imgcls_jax.errors import UserError
from imgcls_jax.options import ReadOptions

VERSION = 2  # raise it whenever a reader would now give other pixels, labels or problems


def cached(name: str, source: Source, reading: ReadOptions, size: int | Shape | None) -> Dataset:
    home = files.data_folder() / "decoded" / _hash([name, replace(reading, skip_bad=False)])
    versions = VERSION, PIL.__version__, pillow_heif.__version__
    current = home / _hash([*versions, *map(_stamp, source.files)])
    shape = size if isinstance(size, tuple) else _remembered_shape(current, source, size)
    folder = current / "x".join(map(str, shape))
    if not _is_whole(folder):
        with files.alone_in(current):  # of processes that start together, one decodes
            # Listed first: a machine that our lock does not reach may finish `folder` at any time.
            existing = {*home.glob("*"), *current.glob(folder.name)} - {current}
            if not _is_whole(folder):
                for outdated in existing:
                    shutil.rmtree(outdated, ignore_errors=True)
                with files.built_once(folder) as draft:
                    _write(draft, decode_all(source.read(), shape), name)
    return _open(folder, name, shape)


def _remembered_shape(folder: Path, source: Source, size: int | None) -> Shape:
    note = folder / f"shape-for-{size}.json"
    if not note.exists():
        shape = choose_shape(source.read(), size)
        with files.alone_in(folder):
            files.write_json(note, shape)
    return tuple(files.read_json(note))


def _write(folder: Path, items: Iterable[Decoded | Problem], name: str) -> None:
    folder.mkdir(mode=0o700)  # these are copies of images that may be private
    rows: list[tuple] = []
    problems: list[Problem] = []
    names: dict[int | str, str | None] = {}
    whys: set[str] = set()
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
            file.write(item.pixels.tobytes())
            rows.append((example.id, item.digest, example.label, example.split))
            if len(rows) % 256 == 0:
                bar(len(rows), f"decoding {name}: {len(rows):,} images")
        size = file.tell()
    if not rows:
        raise UserError(f"{name} has no image that can be read.{list_problems(problems)}")
    class_of = name_classes(names)
    class_names = list(dict.fromkeys(class_of.values()))
    places = {class_name: place for place, class_name in enumerate(class_names)}
    ids, digests, labels, splits = zip(*rows, strict=True)
    index = {
        "class_names": class_names,
        "ids": ids,
        "digests": digests,
        "labels": [UNLABELLED if label is None else places[class_of[label]] for label in labels],
        "splits": splits,
        "problems": problems,
        "why_unlabelled": ", or ".join(sorted(whys)[:3]),
    }
    files.write_json(folder / "index.json", index, indent=None)
    files.write_json(folder / "size.json", size)


def _open(folder: Path, name: str, shape: Shape) -> Dataset:
    index = files.read_json(folder / "index.json")
    return Dataset(
        name=name,
        class_names=tuple(index["class_names"]),
        pixels=PixelFile(folder / "pixels.u8", shape),
        rows=np.arange(len(index["ids"])),
        labels=np.array(index["labels"], np.int32),
        ids=np.array(index["ids"], object),
        digests=np.array(index["digests"]),
        splits=np.array(index["splits"]),
        problems=tuple(Problem(*problem) for problem in index["problems"]),
        why_unlabelled=index["why_unlabelled"],
    )


def _is_whole(folder: Path) -> bool:
    """Cache cleaners and full disks leave parts of a folder behind."""
    try:
        size = files.read_json(folder / "size.json")
        return (folder / "pixels.u8").stat().st_size == size and (folder / "index.json").exists()
    except (OSError, UserError):
        return False


def _stamp(path: Path) -> tuple:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return (str(path),)
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash(value: Any) -> str:
    return files.digest_of(ascii(value).encode())
