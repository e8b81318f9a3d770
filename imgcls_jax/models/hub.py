"""Finding timm's published weights: in a folder, among earlier downloads, or on Hugging Face."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec
import safetensors

from imgcls_jax.errors import UserError
from imgcls_jax.options import Fit, Side
from imgcls_jax.runtime import files, terminal

WEIGHTS, CONFIG, CARD = "model.safetensors", "config.json", "README.md"
SECONDS_TO_CONNECT = 5
FROM_SCRATCH = (
    "python -m experiments.cifar10_quick --data DATA --image-size 48 --epochs 30 --batch-size 50 "
    "--learning-rate 0.04"
)

Spread = Annotated[float, msgspec.Meta(gt=0)]


class Preprocessing(TypedDict):
    input_size: tuple[int, Side, Side]
    mean: tuple[float, float, float]
    std: tuple[Spread, Spread, Spread]
    crop_mode: NotRequired[str]
    license: NotRequired[str | None]


class Config(TypedDict):
    """What timm saves beside the weights."""

    architecture: str
    global_pool: NotRequired[str]
    model_args: NotRequired[dict[str, Any]]
    pretrained_cfg: Preprocessing


@dataclass(frozen=True)
class Source:
    """A Hugging Face name, such as timm/resnet18.a1_in1k, or a folder that holds its files."""

    name: str | Path

    @property
    def folder(self) -> Path | None:
        """What starts in a folder that is here is a path, even if the rest is mistyped."""
        path, name = Path(self.name).expanduser(), self.name
        if isinstance(name, Path) or name.startswith(".") or path.is_dir():
            return path
        is_here = Path(*path.parts[:1]).exists() and not name.startswith("timm/")
        return path if is_here else None

    def file(self, name: str) -> Path:
        """A download is kept, and is used from then on without asking for a newer revision."""
        if not self.folder:
            return _earlier_download(str(self.name), name) or self._download(name)
        if not (self.folder / name).is_file():
            raise UserError(
                f"Cannot read {name} from {self.name}. Give a Hugging Face name, or a folder that "
                "holds that file."
            )
        return self.folder / name

    def config(self) -> Config:
        content = self.file(CONFIG).read_bytes()
        try:
            return msgspec.json.decode(content, type=Config)
        except msgspec.MsgspecError as error:
            raise UserError(f"The {CONFIG} of {self.name} is not timm's: {error}.") from None

    def resizing(self) -> tuple[tuple[int, int], Fit]:
        """The height, the width and the fit of the images that it was trained on."""
        own = self.config()["pretrained_cfg"]
        fits: dict[str, Fit] = {"squash": "stretch", "border": "pad"}
        return own["input_size"][1:], fits.get(own.get("crop_mode", ""), "crop")

    @contextmanager
    def tensors(self) -> Iterator[Any]:
        """The open safetensors file, which holds only arrays. A pickle could run code."""
        path = self.file(WEIGHTS)
        try:
            with safetensors.safe_open(path, "numpy") as opened:
                yield opened
        except safetensors.SafetensorError as error:
            raise UserError(
                f"Cannot read {WEIGHTS} from {self.name}: {error}. Replace {path}."
            ) from None

    def describe(self) -> dict[str, str]:
        """For a run's config.json. A folder has no revision, so its weights' digest stands in."""
        weights = self.file(WEIGHTS)
        card = weights.with_name(CARD)
        text = card.read_text(errors="replace") if card.is_file() else ""
        on_card = re.search(r"^license: *(\S+)", text, re.M)
        stated = {
            CARD: on_card and on_card[1],
            CONFIG: self.config()["pretrained_cfg"].get("license"),
        }
        licences = {name: where for where, name in stated.items() if name}
        each = [f"{x} in {where}" if len(licences) > 1 else x for x, where in licences.items()]
        return {
            "source": str(self.name),
            "revision": files.digest_of(weights.read_bytes())
            if self.folder
            else weights.parent.name,
            "licence": ", but ".join(each) or "not stated",
        }

    def _download(self, name: str) -> Path:
        import huggingface_hub as hub  # slow to import, and most runs use no pretrained network
        from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT

        repository = str(self.name)
        with _explained(repository, name):
            # One request first: a download would retry for half a minute where there is no network.
            waits: Any = SECONDS_TO_CONNECT, HF_HUB_ETAG_TIMEOUT
            size = (
                hub.get_hf_file_metadata(hub.hf_hub_url(repository, name), timeout=waits).size or 0
            )
            if name == WEIGHTS:
                terminal.say(f"Downloading {repository}, {size / 1e6:,.0f} MB. This happens once.")
                with suppress(OSError):  # it only states the licence
                    hub.hf_hub_download(repository, CARD)
            return Path(hub.hf_hub_download(repository, name))


def _earlier_download(repository: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if repository.count("/") != 1:
        raise _unknown(repository)
    found = try_to_load_from_cache(repository, name)
    return Path(found) if isinstance(found, str) else None


@contextmanager
def _explained(repository: str, name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # the hub and its HTTP client share no base class
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.EntryNotFoundError) and status == 404:
            raise UserError(f"{repository} has no {name}, so it cannot be used.") from error
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            raise _unknown(repository) from error
        if isinstance(error, OSError) and error.filename:  # this machine's disk, not the network
            raise
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise UserError(
            f"Cannot reach Hugging Face to download {repository} ({cause}). Give a folder that "
            f"holds its {CONFIG} and {WEIGHTS}, or train from scratch:\n  {FROM_SCRATCH}"
        ) from error


def _unknown(repository: str) -> UserError:
    return UserError(
        f"Hugging Face offers no model called {repository}, nor is that a folder. "
        "Check the spelling at https://huggingface.co/timm. A name looks like "
        "timm/resnet18.a1_in1k."
    )
