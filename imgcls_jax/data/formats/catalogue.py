"""Data sets that tfds has prepared. tfds is imported only when the decoded copy will not do."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from imgcls_jax.data.formats.published import PUBLISHED
from imgcls_jax.data.formats.records import doubt_of_groups, parse_all
from imgcls_jax.data.formats.tfrecord import read_records
from imgcls_jax.data.source import Example, Problem, Source
from imgcls_jax.errors import UserError
from imgcls_jax.options import ReadOptions
from imgcls_jax.runtime import files, terminal

SPLITS = {  # by whole names, since `split_in` would also take "train_extra"
    "train": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "test": "test",
}
WITHHELD = "has its label withheld"


def source(name: str, reading: ReadOptions, download: bool = True) -> Source:
    def check_may_download() -> None:
        if not download:
            raise UserError(f"{name} is not on this machine. To download it, add --data {name}.")

    ours = files.data_folder() / "tfds"
    theirs = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    if name in PUBLISHED:
        folder = files.data_folder() / "published" / name
        if not folder.exists():
            from imgcls_jax.data.formats import preparing

            has_originals = any(preparing.originals_folder(name).glob("*"))
            if not has_originals and (users := _find(name, theirs)):
                return prepared_source(users, reading)
            if not preparing.has_all_originals(name):
                check_may_download()
            preparing.prepare_published(name, folder)
        return prepared_source(folder, without_names(reading))
    if not (found := _find(name, theirs) or _find(name, ours)):
        check_may_download()
        from imgcls_jax.data.formats import preparing

        preparing.prepare_from_catalogue(name, ours)
        if not (found := _find(name, ours)):
            raise UserError(f"tfds left no {name} in {ours}. Check its config and version.")
    return prepared_source(found, reading)


def prepared_source(folder: Path, reading: ReadOptions) -> Source:
    """A version folder, the one with dataset_info.json in it. It is only ever read."""

    def read() -> Iterator[Example | Problem]:
        return _read(folder, reading)

    paths, how = sorted(folder.iterdir()), "a data set that tfds has prepared"
    return Source(paths, read, lambda: doubt_of_groups(read(), reading), lambda: how)


def without_names(reading: ReadOptions) -> ReadOptions:
    """Built-in data needs no keys. One for groups is kept, to be refused rather than ignored."""
    return ReadOptions(group_key=reading.group_key)


def _find(name: str, data_dir: Path) -> Path | None:
    import tensorflow_datasets as tfds

    try:
        return Path(
            tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir).data_dir
        )
    except (tfds.core.DatasetNotFoundError, ValueError):
        return None
    except Exception as error:  # from JSON, protobuf and tfds's own checks
        raise UserError(f"tfds cannot open {name} in {data_dir}: {error}") from error


def _read(folder: Path, reading: ReadOptions) -> Iterator[Example | Problem]:
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder_from_directory(folder)
    except Exception as error:  # from JSON, protobuf and tfds's own checks
        raise UserError(f"tfds cannot open {folder}: {error}") from error
    features = builder.info.features
    image_key, label_key = _choose_features(builder.info, reading)
    is_raw = not isinstance(features[image_key], tfds.features.Image)
    reading = replace(
        reading,
        image_key=image_key,
        label_key=label_key,
        split_key="none",  # tfds has the splits
        raw_shape=features[image_key].shape if is_raw else None,
    )
    names = getattr(features[label_key], "names", None)
    for its_name, info in builder.info.splits.items():
        if not (split := SPLITS.get(its_name)):
            terminal.say(f"Not using the split {its_name} of {builder.name}.")
            continue
        paths = [Path(path) for path in info.filepaths]
        if missing := [path for path in paths if not path.exists()]:
            yield from (Problem(path.name, "no such file", split) for path in missing)
            continue
        count = 0
        for item in parse_all(_records(builder, its_name, paths), its_name, split, reading):
            count += 1
            if isinstance(item, Example) and isinstance(item.label, int) and names:
                known = 0 <= item.label < len(names)  # tfds marks a withheld label with -1
                label, label_name = (item.label, names[item.label]) if known else (None, None)
                item = item._replace(label=label, label_name=label_name, why_unlabelled=WITHHELD)
            yield item
        if count != info.num_examples:
            yield Problem(split, f"has {count:,} of its {info.num_examples:,} records", split)


def _choose_features(info: Any, reading: ReadOptions) -> tuple[str, str]:
    import tensorflow_datasets as tfds

    def choose(chosen: str | None, position: int, kinds: tuple[type, ...]) -> str | None:
        fitting = [key for key, feature in info.features.items() if isinstance(feature, kinds)]
        supervised = (info.supervised_keys or (None, None))[position]
        wanted = [chosen] if chosen else [supervised, ("image", "label")[position]]
        return next((key for key in wanted if key in fitting), None)

    image_key = choose(reading.image_key, 0, (tfds.features.Image, tfds.features.Tensor))
    label_key = choose(reading.label_key, 1, (tfds.features.ClassLabel, tfds.features.Tensor))
    if image_key is None or label_key is None or len(info.features[image_key].shape) != 3:
        raise UserError(
            f"Found no image with a class label in {info.name}. Its features are "
            f"{', '.join(info.features)}. Name two with --image-key and --label-key."
        )
    if not _is_plain(info.features[image_key]):
        raise UserError(
            f"Cannot read {image_key} of {info.name}: {info.features[image_key]}. Store it as an "
            "Image of integers, or as an uncompressed Tensor of one shape."
        )
    return image_key, label_key


def _is_plain(feature: Any) -> bool:
    """tfds stores a float Image as a PNG of its bytes, which would decode as noise."""
    if hasattr(feature, "encoding_format"):
        return feature.np_dtype in (np.uint8, np.uint16)
    encoding = feature.to_json_content().encoding
    is_readable = encoding == "none" or (encoding == "bytes" and feature.np_dtype == np.uint8)
    return is_readable and None not in feature.shape


def _records(builder: Any, split: str, paths: list[Path]) -> Iterator:
    import tensorflow_datasets as tfds

    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        for path in paths:  # tfds would need TensorFlow for these
            yield from read_records(path) if path.stat().st_size else ()
        return
    raw = tfds.decode.DeserializeMethod.RAW_BYTES
    try:
        records = builder.as_data_source(split, deserialize_method=raw)
        for start in range(0, len(records), 256):
            yield from records.__getitems__(range(start, min(start + 256, len(records))))
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise UserError(
            f"tfds cannot read {builder.data_dir}: {cause}\n"
            "Move it away, and have it prepared again."
        ) from error
