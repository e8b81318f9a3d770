"""How much of what is planted in real data `imgcls audit` finds, and how fast.

python benchmarks/planted_faults.py copies DATA SCRATCH  # cifar10, or a folder of photographs
python benchmarks/planted_faults.py labels SCRATCH
python benchmarks/planted_faults.py growth
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from imgcls_jax.audit import duplicates
from imgcls_jax.data.loading import load_dataset

random = np.random.default_rng(1)


def audit(*args: object) -> dict:
    command = [sys.executable, "-m", "imgcls_jax", "audit", *map(str, args), "--json"]
    started = time.perf_counter()
    faults = json.loads(subprocess.check_output(command))
    print(f"The audit took {time.perf_counter() - started:.1f} s")
    return faults


def copies(data: str, scratch: str) -> None:
    """100 copies, at half to twice the size, as JPEGs of quality 40 to 90."""
    folder = Path(scratch, "images")
    if Path(data).is_dir():
        shutil.copytree(data, folder, copy_function=shutil.copyfile)
    else:
        dataset = load_dataset(data)
        for row, (pixels, label) in enumerate(zip(dataset.images(), dataset.labels, strict=True)):
            path = folder / dataset.splits[row] / dataset.class_names[label] / f"{row}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    for path in random.choice(sorted(folder.rglob("*.[jp][pn]g")), 100, replace=False):
        image, factor = Image.open(path), 2 ** random.uniform(-1, 1)
        resized = image.resize([round(side * factor) for side in image.size])
        resized.save(f"{path}.copy.jpg", quality=int(random.integers(40, 91)))
    faults = audit(folder, "--image-size", 32, "--out", Path(scratch, "audit"))
    groups = [{image["id"] for image in group["images"]} for group in faults["duplicates"]]
    found = sum(f"{id}.copy.jpg" in group for group in groups for id in group)
    others = sum(len(group) - 1 for group in groups) - found
    print(f"Found {found} of 100, and {others} other pairs, which need a look")


def labels(scratch: str) -> None:
    """CIFAR-10 with 5% of its training labels flipped, and 100 CIFAR-100 images let in."""
    dataset, others = load_dataset("cifar10"), load_dataset("cifar100")
    train, test = (dataset.select(dataset.splits == name) for name in ("train", "test"))
    images, wrong = train.images(), train.labels.copy()
    flipped, strangers = np.split(random.permutation(len(train))[:2600], [2500])
    wrong[flipped] = (wrong[flipped] + random.integers(1, 10, len(flipped))) % 10
    images[strangers] = others.images(random.permutation(len(others))[:100])
    path, folds = Path(scratch, "flipped.npz"), Path(scratch, "folds")
    path.parent.mkdir(parents=True)
    arrays = {"x_train": images, "y_train": wrong, "x_test": test.images(), "y_test": test.labels}
    np.savez(path, class_names=dataset.class_names, **arrays)
    flags = ["--data", path, "--folds", "3", "--out", folds]
    subprocess.run([sys.executable, "-m", "experiments.cifar10_quick", *flags], check=True)
    faults = audit(path, "--run", folds, "--out", Path(scratch, "audit"))
    for kind, planted in (("suspect_labels", flipped), ("strangers", strangers)):
        rows = [image["row"] for image in faults[kind][: len(planted)]]
        print(f"{np.isin(rows, planted).mean():.1%} of the first {len(rows)} {kind} were planted")
    listed = [image["row"] for image in faults["suspect_labels"] if image["confident"]]
    print(f"{np.isin(listed, flipped).mean():.1%} of the {len(listed)} confident ones were planted")


def growth() -> None:
    """The search alone, on CIFAR-10 in up to ten different turns and shifts."""
    images, signatures = load_dataset("cifar10").images(), []
    for view in range(10):
        turned = np.roll(np.rot90(images, view % 4, (1, 2)), 5 * (view // 4), axis=2)
        signatures.append(duplicates.signatures(turned))
    for views in (1, 10):
        started = time.perf_counter()
        pairs = duplicates.near_pairs(np.concatenate(signatures[:views]))
        seconds = time.perf_counter() - started
        print(f"{views * len(images):,} images: {len(pairs):,} pairs in {seconds:.1f} s")


if __name__ == "__main__":
    {"copies": copies, "labels": labels, "growth": growth}[sys.argv[1]](*sys.argv[2:])
