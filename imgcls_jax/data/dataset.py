"""Decoded images with their labels."""

import math
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt8

from imgcls_jax.data.source import Problem
from imgcls_jax.errors import UserError, some_of

UNLABELLED = -1

Read = Callable[[slice | np.ndarray], UInt8[np.ndarray, "m h w c"]]


class PixelFile:
    """Raw images, one after another. A memory map would count all that it has read as memory."""

    def __init__(self, path: Path, image_shape: tuple[int, ...], dtype: type = np.uint8) -> None:
        self.path, self.image_shape, self.dtype = path, image_shape, dtype
        self._file = os.open(path, os.O_RDONLY)  # so it outlives a clean-up of the cache
        weakref.finalize(self, os.close, self._file)

    def __reduce__(self) -> tuple:
        return PixelFile, (self.path, self.image_shape, self.dtype)

    def read(self, rows: Int[np.ndarray, " m"]) -> UInt8[np.ndarray, "m h w c"]:
        images: np.ndarray = np.empty((*np.shape(rows), *self.image_shape), self.dtype)
        each = images.reshape(-1, *self.image_shape)
        for image, row in zip(each, np.ravel(rows).tolist(), strict=True):
            if os.preadv(self._file, [image], row * image.nbytes) < image.nbytes:
                raise UserError(f"{self.path} was cut short while in use. Try again.")
        return images


@dataclass(frozen=True)
class Dataset:
    """A selection of rows from a file, so that selecting copies no pixels."""

    name: str
    class_names: tuple[str, ...]
    pixels: PixelFile
    rows: Int[np.ndarray, " n"]
    labels: Int[np.ndarray, " n"]  # places in `class_names`, or UNLABELLED
    ids: Shaped[np.ndarray, " n"]  # a path or record name
    digests: Shaped[np.ndarray, " n"]  # of the content: the same after a rename or a resize
    pictures: Shaped[np.ndarray, " n"]  # also the same after a change of comments or tags
    groups: Shaped[np.ndarray, " n"]  # the same for images that must be on one side of a split
    splits: Shaped[np.ndarray, " n"]  # "train", "validation" or "test", as the source has it
    problems: tuple[Problem, ...]  # what the source held but could not give
    why_unlabelled: str
    doubt: str | None  # why the labels or splits cannot be trusted
    how: str  # how the source was read, in words that follow "as"
    remarks: dict[str, int]  # the number of images with each of `decode`'s remarks, such as FRAMES
    bits: int | None  # that 16-bit files use, if there are any

    def _repr_html_(self) -> str:
        from imgcls_jax.reports.notebook import of_dataset

        return of_dataset(self)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.pixels.image_shape

    def images(self, which: slice | np.ndarray = slice(None)) -> UInt8[np.ndarray, "m h w c"]:
        return self.pixels.read(self.rows[which])

    def in_pieces(self) -> Iterator[UInt8[np.ndarray, "m h w c"]]:
        """All the images, a few MiB at a time."""
        step = max(1, 2**22 // math.prod(self.image_shape))
        return (self.images(slice(start, start + step)) for start in range(0, len(self), step))

    def select(self, which: Bool[np.ndarray, " n"] | Int[np.ndarray, " m"]) -> "Dataset":
        columns = ("rows", "labels", "ids", "digests", "pictures", "groups", "splits")
        return replace(self, **{column: getattr(self, column)[which] for column in columns})

    def class_counts(self) -> dict[str, int]:
        counts = np.bincount(self.labels[self.labels != UNLABELLED], None, len(self.class_names))
        return dict(zip(self.class_names, counts.tolist(), strict=True))

    def renumbered(self, class_names: tuple[str, ...]) -> "Dataset":
        """Number the labels by another list of classes. Any that it lacks become unlabelled."""
        places = {name: place for place, name in enumerate(class_names)}
        labels = np.array([*(places.get(x, UNLABELLED) for x in self.class_names), UNLABELLED])
        return replace(self, class_names=class_names, labels=labels.astype(np.int32)[self.labels])

    def with_classes(self, class_names: tuple[str, ...]) -> "Dataset":
        """`renumbered`, for data whose classes must all be among `class_names`."""
        known = set(class_names)
        if unknown := [x for x, count in self.class_counts().items() if count and x not in known]:
            raise UserError(
                f"{self.name} has labels that the model does not know: {some_of(unknown, 20)}.\n"
                f"Its training images have {some_of(class_names, 10)}. Rename or remove the others."
            )
        return self.renumbered(class_names)


Images = Dataset | np.ndarray


def reader(images: Images) -> Read:
    if isinstance(images, Dataset):
        return images.images
    return lambda which: images[which]
