"""Time what surrounds the training step, beside Keras and tf.data. It needs CIFAR-10.

python benchmarks/stages.py CIFAR10_VGG_RUN LANDMARK_FOLDER [--peer-python PYTHON]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro
from PIL import Image

from experiments.cifar10_vgg import experiment
from imgcls_jax.benchmark.networks import describe_for_peers
from imgcls_jax.benchmark.race import only_the_benchmark
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.runtime import files
from imgcls_jax.runtime.text import table

HERE = Path(__file__).absolute().parent


def compare(
    run: Path, landmarks: Path, /, peer_python: str = sys.executable, rounds: int = 3
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_inputs(folder, landmarks)
        environments = {
            peer_python: only_the_benchmark(folder / "peer"),
            sys.executable: {"PYTHONPATH": str(HERE.parent)},
        }

        def seconds(*command: object) -> dict[str, float]:
            """What the command prints as its own timings, or else its whole time."""
            started = time.perf_counter()
            done = subprocess.run(
                list(map(str, command)),
                cwd=folder,
                env=os.environ | environments[str(command[0])],
                capture_output=True,
                text=True,
                check=True,
            )
            whole = {"whole process": time.perf_counter() - started}
            return json.loads(done.stdout) if done.stdout.startswith("{") else whole

        ours, peer = (
            (sys.executable, HERE / "stages_ours.py"),
            (peer_python, HERE / "stages_keras.py"),
        )
        stages = {name: ((*ours, name), (*peer, name)) for name in ("start", "augment", "read")}
        predict = (sys.executable, "-m", "imgcls_jax", "predict", run.absolute(), "image.png")
        stages["predict"] = predict, (*peer, "predict")
        seconds(*peer, "save")
        rows = [("Stage", "Ours, ms", "Peer, ms", "Our lead")]
        for name, commands in stages.items():
            # The first turn fills the caches.
            turns = [[seconds(*command) for command in commands] for _ in range(rounds + 1)][1:]
            for part in turns[0][0]:
                a, b = (statistics.median(turn[side][part] for turn in turns) for side in (0, 1))
                rows.append(
                    (f"{name}: {part}", f"{a * 1e3:.2f}", f"{b * 1e3:.2f}", f"{b / a:.2f}x")
                )
        print(table(rows))


def write_inputs(folder: Path, landmarks: Path) -> None:
    cifar10 = load_dataset("cifar10")
    train = cifar10.select(cifar10.splits == "train")
    np.savez(folder / "cifar10.npz", images=train.images(), labels=train.labels)
    np.save(folder / "fashion.npy", load_dataset("fashion_mnist_sample").images(slice(3200)))
    Image.fromarray(train.images(slice(1))[0]).save(folder / "image.png")
    (folder / "landmarks").symlink_to(landmarks.absolute())
    network = describe_for_peers(experiment, classes=10)
    job = {"network": network, "pixel_range": (0, 1), "learning_rate": experiment.learning_rate}
    files.write_json(folder / "job.json", job)


if __name__ == "__main__":
    tyro.cli(compare, description=__doc__)
