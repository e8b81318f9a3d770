"""Choices that commands and experiments share. It imports no arrays, so that --help is instant."""

import inspect
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from imgcls_jax.errors import UserError

LARGEST_IMAGE_SIZE = 4096

Side = Annotated[int, Meta(ge=1, le=LARGEST_IMAGE_SIZE)]  # of an image, as a file states it
Fit = Literal["stretch", "crop", "pad"]
TTA = Literal["off", "flip", "flip_and_shift"]
Precision = Literal["auto", "float32", "bfloat16", "int8", "int8_if_faster"]
Schema = Literal["standard", "landmark"]


@dataclass(frozen=True)
class ReadOptions:
    """How to read data that does not use the usual names.

    Example:
        Experiment(data="labels.csv", reading=ReadOptions(label_key="species"), model=models.MLP)
    """

    image_key: str | None = None
    """The column, array or TFRecord feature that holds the images."""
    label_key: str | None = None
    """The column, array or TFRecord feature that holds the labels."""
    raw_shape: tuple[int, int, int] | None = None
    """Of flat pixels: height, width and channels, or channels first, as in CIFAR's 3 32 32."""
    skip_bad: bool = False
    """Leave out, and count, the images that cannot be used."""
    split_key: str | None = None
    """The column, feature or array that says train, val or test. none: ignore columns and lists."""
    group_key: str | None = None
    """The column, feature or array, such as a patient's id, whose images stay in one split."""
    class_level: int | None = None
    """Which folders are the classes, apart from splits: 1 for the top ones, 2 for the next."""

    def __post_init__(self) -> None:
        if self.raw_shape and min(self.raw_shape) < 1:
            raise UserError(f"--raw-shape must be three numbers above 0, not {self.raw_shape}.")
        if self.class_level is not None and self.class_level < 1:
            raise UserError(f"--class-level must be at least 1, not {self.class_level}.")

    @property
    def ignores_splits(self) -> bool:
        return self.split_key == "none"

    @property
    def split_column(self) -> str | None:
        return None if self.ignores_splits else self.split_key


def check_image_size(size: int | None, flag: str = "--image-size") -> None:
    if size is not None and not 1 <= size <= LARGEST_IMAGE_SIZE:
        raise UserError(f"{flag} must be from 1 to {LARGEST_IMAGE_SIZE}, not {size}.")


class MethodsAsSettings:
    """Lets a subclass of a dataclass override a field with a method, or with a plain value.

    A dataclass takes a new default only from an annotated name, and would ignore these.
    """

    def __init_subclass__(cls) -> None:
        for name, inherited in getattr(cls, "__dataclass_fields__", {}).items():
            if name in vars(cls):
                cls.__annotations__.setdefault(name, inherited.type)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            # `dataclasses.replace` hands over methods that are bound to the old settings.
            method: Any = getattr(value, "__func__", value)
            if _is_method(method) and getattr(type(self), name, None) is method:
                vars(self)[name] = getattr(type(self), name).__get__(self)


def _is_method(value: object) -> bool:
    return inspect.isfunction(value) and "self" in inspect.signature(value).parameters
