"""MNIST, Fashion-MNIST and CIFAR as their publishers ship them: where, and how to read them."""

import difflib
import gzip
import hashlib
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

Arrays = dict[str, tuple[np.ndarray, np.ndarray]]  # a split's name to its images and labels


@dataclass(frozen=True)
class Published:
    urls: tuple[str, ...]
    read: Callable[[list[Path]], Arrays]  # takes a file for each URL
    image_shape: tuple[int, int, int]
    class_names: tuple[str, ...]
    content_sha256: str


def content_sha256(arrays: Arrays) -> str:
    """Of the images and labels, in whatever order and under whatever compression they came."""
    each = [
        hashlib.sha256(f"{split} {label} ".encode() + image.tobytes()).digest()
        for split, (images, labels) in arrays.items()
        for image, label in zip(images, labels.tolist(), strict=True)
    ]
    return hashlib.sha256(b"".join(sorted(each))).hexdigest()


def _idx_urls(base: str) -> tuple[str, ...]:
    kinds = ("images-idx3", "labels-idx1")
    return tuple(f"{base}{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in kinds)


def _read_idx(paths: list[Path]) -> Arrays:
    def values(path: Path, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    return {
        split: (values(images, header=16).reshape(-1, 28, 28, 1), values(labels, header=8))
        for split, (images, labels) in {"train": paths[:2], "test": paths[2:]}.items()
    }


def _read_cifar(paths: list[Path], label_bytes: int) -> Arrays:
    """A row is its label (CIFAR-100: coarse, then fine) and then three planes of 32x32."""
    parts: dict[str, list[bytes]] = {"train": [], "test": []}
    with tarfile.open(paths[0]) as archive:
        contents = {
            Path(member.name).name: file.read()
            for member in archive
            if member.name.endswith(".bin") and (file := archive.extractfile(member))
        }
    for name in sorted(name for name in contents if not name.startswith(".")):
        parts["test" if name.startswith("test") else "train"].append(contents[name])
    arrays = {}
    for split, pieces in parts.items():
        rows = np.frombuffer(b"".join(pieces), np.uint8).reshape(-1, label_bytes + 3072)
        images = rows[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        arrays[split] = np.ascontiguousarray(images), rows[:, label_bytes - 1]
    return arrays


_FASHION = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"
_CIFAR100 = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus
    butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch
    crab crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo
    keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain
    mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain
    plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk
    skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone
    television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm
"""

PUBLISHED = {
    "mnist": Published(
        _idx_urls("https://storage.googleapis.com/cvdf-datasets/mnist/"),
        _read_idx,
        (28, 28, 1),
        tuple("0123456789"),
        "ef8143e7a15e0b3a95f151c7afeb38bdf717f16572a369ec61830d32746376ed",
    ),
    "fashion_mnist": Published(
        _idx_urls("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"),
        _read_idx,
        (28, 28, 1),
        tuple(_FASHION.split(",")),
        "80bcf1c3731dbe6199758e6fe06355ca8b9e369592fabfc0c7ccb333365a59b9",
    ),
    "cifar10": Published(
        ("https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",),
        partial(_read_cifar, label_bytes=1),
        (32, 32, 3),
        tuple(_CIFAR10.split()),
        "e17ae26d9622378fe898a115f40baa06b528285d35460266da2440e10a2f283d",
    ),
    "cifar100": Published(
        ("https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",),
        partial(_read_cifar, label_bytes=2),
        (32, 32, 3),
        tuple(_CIFAR100.split()),
        "6e4776436e5fa24fc95fd4d98089411ac9f2484372b95483527f29d0b1369bf7",
    ),
}


def did_you_mean(name: str, folder: Path) -> str:
    """A question, if `name` is close to a built-in data set's or to something in `folder`."""
    others = [x.name for x in islice(folder.glob("*"), 1000)]
    known = {x.lower(): x for x in (*PUBLISHED, "fashion_mnist_sample", *others)}
    close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.8)
    return f"Did you mean {known[close[0]]}? " if close else ""
