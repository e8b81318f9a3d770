"""Finding the image for each id of a contest's sample submission."""

import os
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from imgcls_jax.data.formats import label_table, listings, parquet
from imgcls_jax.data.formats.archives import is_archive
from imgcls_jax.data.formats.arrays import is_array
from imgcls_jax.data.formats.locating import Nearby, NoImages, as_a_spreadsheet_keeps_it
from imgcls_jax.data.formats.table import (
    SUFFIXES,
    Table,
    is_submission,
)
from imgcls_jax.data.loading import open_source
from imgcls_jax.data.source import Example, Problem, Source, list_problems, say_how
from imgcls_jax.data.split_names import split_in
from imgcls_jax.data.walking import Finder
from imgcls_jax.errors import UserError, some_of
from imgcls_jax.options import ReadOptions
from imgcls_jax.runtime import terminal
from imgcls_jax.runtime.text import unguard


def find_test_images(
    sample: Table, key: int, images: str | Path | None, reading: ReadOptions, named: str | None
) -> tuple[Source, list[str]]:
    """The images, and what the sample may call each. `named` is the user's own `--image-key`."""
    reading = ReadOptions(
        image_key=reading.image_key, raw_shape=reading.raw_shape, split_key="none"
    )
    path = Path(images).expanduser() if images else None

    def all_in(data: str | Path) -> tuple[Source, list[str]]:
        source = open_source(data, reading, alone=True)
        say_how(data, source.how())
        return source, [item.id for item in source.read()]

    if path and not (path.suffix.lower() in SUFFIXES and path.is_file()):
        return all_in(path)
    # A test.csv says which image each id has, or holds its pixels.
    beside = listings.split_lists_near(sample.path.parent)
    tests = [x for x in beside if split_in(x.stem) == "test" and not is_submission(x)]
    tables = [path] if path else [*(x for x in tests if x.suffix.lower() in SUFFIXES), sample.path]
    # The training table's column of images may have another name in the test table.
    for table, image_key in product(tables, dict.fromkeys([reading.image_key, named])):
        with suppress(NoImages):
            nearby = Nearby(table.parent, side="test")
            listed = label_table.read_listed(table, replace(reading, image_key=image_key), nearby)
            if listed.has_images() and (path or len(listed.items) >= len(set(sample.column(key)))):
                found = listed.meaning.table
                if (place := found.find(sample.header[key])) is None and not listed.files():
                    place = found.find("id")
                names = [x.id for x in listed.items] if place is None else found.column(place)
                title = found.titles[listed.meaning.image]
                terminal.say(f"Taking the images from the column {title} of {table}.")
                return label_table.source_of(listed, reading, nearby, alone=True), names
    others = (x for x in sample.path.parent.iterdir() if split_in(x.name) == "test" and not path)
    packed = [x for x in others if is_archive(x) or is_array(x) or parquet.is_parquet(x)]
    if len(packed) == 1:
        return all_in(packed[0])
    if named:
        raise UserError(
            f"Found no images in a column called {named} of {some_of(x.name for x in tables)}. "
            "Check --image-key, or leave it out."
        )
    raise UserError(
        f"Found no images for the ids of {sample.path}. Say where they are: "
        f"imgcls predict RUN IMAGES --submission {sample.path.name}"
    )


def places_of(ids: list[str], names: list[str], source: Source) -> list[int]:
    """Of each id's image among the source's. Rows of pixels have no names, and are counted."""
    # train/ and test/ may both count from 0.
    is_training = [split_in(name.rpartition("/")[0]) == "train" for name in names]
    held_out = [x for x, barred in enumerate(is_training) if not barred]
    exact = {unguard(names[place]): place for place in held_out}
    finder = Finder([as_a_spreadsheet_keeps_it(names[place]) for place in held_out])
    found = [
        [exact[id]]
        if id in exact
        else [held_out[x] for x in finder.find(as_a_spreadsheet_keeps_it(id))]
        for id in ids
    ]
    files = [
        x.image if isinstance(x, Example) and isinstance(x.image, Path) else None
        for x in source.read()
    ]
    numbers = [int(id) if id.isdecimal() else -1 for id in ids]
    first = min(numbers)
    are_counted = first in (0, 1) and sorted(numbers) == list(range(first, first + len(names)))
    if are_counted and not all(found) and not any(files):
        return [number - first for number in numbers]
    problems = [
        Problem(id, "fits several images" if len(places) > 1 else "has no image")
        for id, places in zip(ids, found, strict=True)
        if len(places) != 1 or ((file := files[places[0]]) and not os.path.exists(file))  # noqa: PTH110
    ]
    if problems:
        raise UserError(
            f"{len(problems):,} of the sample's {len(ids):,} ids cannot be answered:"
            f"{list_problems(problems[:20])}\nEach needs one image."
        )
    return [place for (place,) in found]
