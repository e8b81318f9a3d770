"""How much of what is planted in real data `imgcls audit` finds, and how fast.

python benchmarks/planted_faults.py copies DATA SCRATCH  # cifar10, or a folder of photographs
python benchmarks/planted_faults.py growth

python benchmarks/planted_faults.py flip SCRATCH
imgcls train SCRATCH/flipped.npz --folds 5 --out SCRATCH/folds
python benchmarks/planted_faults.py labels SCRATCH SCRATCH/folds  # needs cleanlab
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from imgcls_jax.audit import duplicates
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.run_folder import held_out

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


def flip(scratch: str, others: str = "cifar100") -> None:
    """20,000 CIFAR-10 images, of which 5% get a wrong label and 100 give way to `others`."""
    dataset, outside = load_dataset("cifar10"), load_dataset(others)
    train, test = (dataset.select(dataset.splits == name) for name in ("train", "test"))
    train = train.select(np.sort(random.permutation(len(train))[:20_000]))
    images, wrong = train.images(), train.labels.copy()
    flipped, strangers = np.split(random.permutation(len(train))[:1100], [1000])
    wrong[flipped] = (wrong[flipped] + random.integers(1, 10, len(flipped))) % 10
    images[strangers] = outside.images(random.permutation(len(outside))[:100])
    Path(scratch).mkdir(parents=True)
    test = test.select(np.arange(100))  # a run needs some, but the audit does not
    arrays = {"x_train": images, "y_train": wrong, "x_test": test.images(), "y_test": test.labels}
    np.savez(Path(scratch, "flipped.npz"), class_names=dataset.class_names, **arrays)
    np.savez(Path(scratch, "planted.npz"), suspect_labels=flipped, strangers=strangers)


def labels(scratch: str, runs: str) -> None:
    """The audit's suspects in what `flip` wrote, and cleanlab's from the same probabilities."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    def show(name: str, rows: ArrayLike, kind: str = "suspect_labels") -> None:
        found = np.isin(rows, planted[kind])
        print(f"{name}: {found.mean():.1%} of {len(found):,} were planted")

    path, planted = Path(scratch, "flipped.npz"), np.load(Path(scratch, "planted.npz"))
    with TemporaryDirectory() as folder:
        faults = audit(path, "--run", runs, "--out", Path(folder, "audit"))
    for kind, rows in planted.items():
        show(f"The first {kind}", [image["row"] for image in faults[kind][: len(rows)]], kind)
    show("The confident ones", [x["row"] for x in faults["suspect_labels"] if x["confident"]])

    dataset, (_, opinions) = load_dataset(str(path)), held_out.read(Path(runs))
    train = dataset.select(dataset.splits == "train")
    probabilities = np.array([[opinions[x][label] for label in range(10)] for x in train.digests])
    for method in ("self_confidence", "normalized_margin", "confidence_weighted_entropy"):
        quality = get_label_quality_scores(train.labels, probabilities, method=method)
        show(f"cleanlab's {method}", np.argsort(quality)[: len(planted["suspect_labels"])])
    issues = find_label_issues(train.labels, probabilities, n_jobs=1)
    show("cleanlab's find_label_issues", np.flatnonzero(issues))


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
    {x.__name__: x for x in (copies, flip, labels, growth)}[sys.argv[1]](*sys.argv[2:])
