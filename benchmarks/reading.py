"""Race the first reading of many small image files against torchvision and Hugging Face.

    python benchmarks/reading.py FOLDER PEER_PYTHON

FOLDER has class folders of one size of image. Each contender is a new process, and its time runs
from after its imports until every image has been decoded. Ours also checks the folders, identifies
each image, and writes the decoded copy. The peers try each number of processes, and keep the best.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

ROUNDS = 3


def ours(folder: str, _: int) -> Callable[[], int]:
    from imgcls_jax.data.loading import load_dataset

    return lambda: len(load_dataset(folder))


def torchvision(folder: str, workers: int) -> Callable[[], int]:
    import torch
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image

    torch.set_num_threads(1)  # more are slower on images so small

    def load(path: str) -> torch.Tensor:  # faster than its own reader of files, and than Pillow
        with open(path, "rb") as file:  # noqa: PTH123
            return decode_image(torch.frombuffer(bytearray(file.read()), dtype=torch.uint8))

    def read() -> int:
        batches = DataLoader(ImageFolder(folder, loader=load), 512, **_with(workers))
        return sum(len(images) for images, _ in batches)

    return read


def hugging_face(folder: str, workers: int) -> Callable[[], int]:
    import datasets
    from torch.utils.data import DataLoader

    def read() -> int:
        # Its own "imagefolder" takes longer to list the files than this takes to decode them.
        paths = [f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names]
        data = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
        batches = DataLoader(data.with_format("numpy"), 512, **_with(workers))
        return sum(len(batch["image"]) for batch in batches)

    return read


def _with(workers: int) -> dict:
    """Forked workers import nothing again."""
    return {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}


def images_per_second(python: str, name: str, folder: str, workers: int) -> float:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"IMGCLS_DATA": cache, "HF_HOME": cache}
        command = [python, __file__, folder, name, str(workers)]
        return float(subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL))


if __name__ == "__main__":
    if len(sys.argv) == 4:
        read = globals()[sys.argv[2]](sys.argv[1], int(sys.argv[3]))
        started = time.perf_counter()
        print(read() / (time.perf_counter() - started))
        sys.exit()
    folder, peer_python = sys.argv[1:]
    entries = [(sys.executable, "ours", folder, 0)]
    for peer in ("torchvision", "hugging_face"):
        entries += [(peer_python, peer, folder, x) for x in (0, os.process_cpu_count())]
    rounds = [[images_per_second(*entry) for entry in entries] for _ in range(ROUNDS)]
    best: dict[str, float] = {}
    for (_, name, _, _), speeds in zip(entries, zip(*rounds, strict=True), strict=True):
        best[name] = max(best.get(name, 0), statistics.median(speeds))
    for name, speed in best.items():
        print(f"{name:14}{speed:8,.0f} images a second; we are {best['ours'] / speed:.2f}x")
