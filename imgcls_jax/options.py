"""Choices that commands and experiments share. It imports no arrays, so that --help is instant."""

from dataclasses import dataclass
from typing import Literal

from imgcls_jax.errors import UserError

LARGEST_IMAGE_SIZE = 4096

TTA = Literal["off", "flip", "flip_and_shift"]
Precision = Literal["auto", "float32", "bfloat16"]
Schema = Literal["standard", "landmark"]


@dataclass(frozen=True)
class ReadOptions:
    """How to read data that does not use the usual names."""

    image_key: str | None = None
    """The TFRecord feature, CSV column or .npz array that holds the images."""
    label_key: str | None = None
    """The TFRecord feature, CSV column or .npz array that holds the labels."""
    raw_shape: tuple[int, int, int] | None = None
    """Height, width and channels of flat pixels that are stored without a shape."""
    skip_bad: bool = False
    """Leave out, and count, the images that cannot be used."""

    def __post_init__(self) -> None:
        if self.raw_shape and min(self.raw_shape) < 1:
            raise UserError(f"--raw-shape must be three numbers above 0, not {self.raw_shape}.")


def check_image_size(size: int | None) -> None:
    if size is not None and not 1 <= size <= LARGEST_IMAGE_SIZE:
        raise UserError(f"--image-size must be from 1 to {LARGEST_IMAGE_SIZE}, not {size}.")
