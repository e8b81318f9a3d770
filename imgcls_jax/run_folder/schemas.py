"""What a run's JSON files must hold before any of it is used. They may hold more."""

from typing import Annotated, Literal, NotRequired, TypedDict

from msgspec import Meta

from imgcls_jax.options import TTA, Fit, Side

Count = Annotated[int, Meta(ge=0, le=2**62)]
Positive = Annotated[int, Meta(ge=1, le=2**62)]


class Version(TypedDict):
    format_version: NotRequired[int]


class Reading(TypedDict):
    image_key: str | None
    label_key: str | None
    raw_shape: tuple[Positive, Positive, Positive] | None
    skip_bad: bool
    split_key: NotRequired[str | None]
    group_key: NotRequired[str | None]
    class_level: NotRequired[Positive | None]


class Settings(TypedDict):
    reading: Reading
    seed: Count
    train_size: Positive | None
    comment: str
    fold: NotRequired[tuple[Count, Positive] | None]
    leave_out: NotRequired[str | None]
    tta: NotRequired[TTA]


class Preprocessing(TypedDict):
    image_shape: tuple[Side, Side, Literal[1, 2, 3, 4]]
    pixel_range: tuple[float, float]
    fit: NotRequired[Fit]
    bits: NotRequired[Literal[8, 10, 12, 14, 16] | None]
    last_band_is_alpha: NotRequired[bool]


class Pretrained(TypedDict):
    source: str
    revision: str
    licence: str


class Graph(TypedDict):
    sha256: str
    arguments: list[Count]
    platforms: Annotated[list[Literal["cpu", "cuda", "rocm", "tpu"]], Meta(min_length=2)]
    calling_convention: Count


class Config(TypedDict):
    """config.json"""

    name: str
    source: Annotated[str, Meta(pattern=r"^[^\x00]+$")]
    data_digest: NotRequired[str]
    settings: Settings
    class_names: Annotated[list[str], Meta(min_length=2)]
    preprocessing: Preprocessing
    pretrained: NotRequired[Pretrained]
    graph: NotRequired[Graph]
    images: dict[str, Count]
    test_images_with_copies: NotRequired[Count]
    validation_images_with_copies: NotRequired[Count]
    device: str
    precision: str
    versions: dict[str, str]


class Result(TypedDict):
    """result.json"""

    test_accuracy: float
    test_loss: float
    score: float
    best_epoch: Positive
    skipped_images: Count
    total_seconds: float


class Row(TypedDict):
    epoch: Positive
    step: Positive
    train_loss: float
    train_accuracy: float
    validation_loss: NotRequired[float]
    validation_accuracy: NotRequired[float]
    seconds: float


class Notes(TypedDict):
    """A checkpoint's metadata."""

    history: list[Row]
    best: Row | None
    checksums: NotRequired[dict[Literal["weights", "training"], int]]
