"""Downloading a data set and having tfds prepare it, in our own data folder."""

import contextlib
import io
import shutil
import subprocess
import sys
import tarfile
import zlib
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from imgcls_jax.data.formats import download
from imgcls_jax.data.formats.published import PUBLISHED, Arrays, content_sha256, did_you_mean
from imgcls_jax.errors import UserError
from imgcls_jax.runtime import files, terminal


def originals_folder(name: str) -> Path:
    return files.data_folder() / "originals" / name


def has_all_originals(name: str) -> bool:
    return all(_original(name, url).exists() for url in PUBLISHED[name].urls)


def _original(name: str, url: str) -> Path:
    return originals_folder(name) / url.rpartition("/")[2]


def prepare_published(name: str, target: Path) -> None:
    """tfds's own builders for these four call TensorFlow. This one does not."""
    published = PUBLISHED[name]

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        VERSION = tfds.core.Version("1.0.0")
        url_infos: Any = {}  # noqa: RUF012 (tfds has these URLs' checksums in its common list)

        def _info(self) -> Any:
            image = tfds.features.Tensor(
                shape=published.image_shape, dtype=np.uint8, encoding="bytes"
            )
            label = tfds.features.ClassLabel(names=published.class_names)
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict({"image": image, "label": label}),
                supervised_keys=("image", "label"),
                disable_shuffling=True,
            )

        def _split_generators(self, dl_manager: Any) -> dict[str, Iterator]:
            return {split: self._generate_examples(*pair) for split, pair in arrays.items()}

        def _generate_examples(self, images: np.ndarray, labels: np.ndarray) -> Iterator:
            for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
                yield index, {"image": image, "label": label}

    Builder.name = name
    with files.lock_directory(target.parent):
        if target.exists():  # another process made it while this one waited
            return
        terminal.say(f"Preparing {name} in {target}. This happens once.")
        # One for each machine, since the lock may not reach the others.
        downloads = target.with_name(f".{name}-download-{files.this_machine()}")
        paths = [_obtain(name, url, downloads) for url in published.urls]
        try:
            arrays = _read_verified(name, paths)
        except UserError:
            shutil.rmtree(downloads, ignore_errors=True)
            raise
        with files.built_once(target) as draft, _quiet():
            builder = Builder(data_dir=draft.parent / "work", file_format="array_record")
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
            Path(builder.data_dir).rename(draft)
        shutil.rmtree(downloads, ignore_errors=True)


def prepare_from_catalogue(name: str, data_dir: Path) -> None:
    try:
        builder = tfds.builder_cls(name.split(":")[0].split("/")[0])
    except (tfds.core.DatasetNotFoundError, ValueError):
        raise UserError(
            f"{name} is neither a file or folder here nor a data set in the tfds catalogue. "
            f"{did_you_mean(name, Path())}The built-in names are {', '.join(PUBLISHED)} and "
            "fashion_mnist_sample."
        ) from None
    if find_spec("tensorflow") is None:
        raise UserError(
            f"Preparing {name} takes TensorFlow, once. In the project's folder, run "
            'pip install -e ".[catalogue]".'
        )
    originals = originals_folder(builder.name)
    if not any(originals.glob("*")):
        listed = Path(tfds.core.tfds_path(f"url_checksums/{builder.name}.txt"))
        checksums = tfds.core.download.checksums
        urls = builder.url_infos or (checksums.load_url_infos(listed) if listed.exists() else {})
        if url := next((url for url in urls if url.startswith("http")), None):
            with _explained(builder.name, url):  # tfds would retry for minutes
                download.check_available(url)
    terminal.say(f"Preparing {name} in {data_dir}. This happens once.")
    # In its own process, so that TensorFlow never shares one, or a GPU, with JAX.
    command = [sys.executable, "-m", __name__, name, str(data_dir), str(originals)]
    if subprocess.run(command, stdout=sys.__stderr__, check=False).returncode:
        raise UserError(f"tfds could not prepare {name}; its reason is above.")


def _obtain(name: str, url: str, downloads: Path) -> Path:
    """Not by tfds's downloader, which waits for ever on a connection that stalls."""
    if (original := _original(name, url)).exists():
        return original
    if not (target := downloads / original.name).exists():
        downloads.mkdir(exist_ok=True)
        with _explained(name, url):
            download.download(url, target)
    return target


@contextlib.contextmanager
def _explained(name: str, url: str) -> Iterator[None]:
    try:
        yield
    except download.DownloadError as cause:
        urls = PUBLISHED[name].urls if name in PUBLISHED else ()
        others = ", ".join(other.rpartition("/")[2] for other in urls if other != url)
        raise UserError(
            f"Could not download {url} ({cause}).\nTry again, put that file"
            f"{f' (and {others})' if others else ''} in {originals_folder(name)}, or work offline "
            "with --data fashion_mnist_sample."
        ) from cause


def _read_verified(name: str, paths: list[Path]) -> Arrays:
    published = PUBLISHED[name]
    with contextlib.suppress(ValueError, EOFError, OSError, tarfile.TarError, zlib.error):
        arrays = published.read(paths)
        if _are_published_bytes(published.urls, paths):
            return arrays
        if content_sha256(arrays) == published.content_sha256:
            return arrays
    for path in paths:
        if download.is_web_page(path.read_bytes()[:100]):
            raise UserError(f"{path} is a web page, and not the data. Download the file itself.")
    raise UserError(
        f"The files for {name} are damaged, or hold other images than the published ones. "
        f"Replace or remove any in {originals_folder(name)}, and try again."
    )


def _are_published_bytes(urls: tuple[str, ...], paths: list[Path]) -> bool:
    checksums = tfds.core.download.checksums
    known = checksums.get_all_url_infos()
    return all(
        url in known and known[url].checksum == checksums.compute_url_info(path).checksum
        for url, path in zip(urls, paths, strict=True)
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """tfds prints to standard output, which is for results. Its bars suit only a terminal."""
    if not sys.stderr.isatty():
        tfds.disable_progress_bar()
    with contextlib.redirect_stdout(io.StringIO()):
        yield


def _prepare_with_tensorflow(name: str, data_dir: str, originals: str) -> None:
    builder = tfds.builder(name, data_dir=data_dir)
    features = builder.info.features
    if not any(isinstance(feature, tfds.features.Image) for feature in features.values()):
        sys.exit(f"{name} has no images. Its features are {', '.join(features)}.")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(manual_dir=originals))


if __name__ == "__main__":
    _prepare_with_tensorflow(*sys.argv[1:])
