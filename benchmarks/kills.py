"""Kill runs at random moments, resume them, and compare their ends with an unbroken run's.

    python benchmarks/kills.py KILLS SECONDS

A run starts with an empty data cache, and is first killed within a fifth of SECONDS of claiming its
folder. Each later life gets up to SECONDS from its first line of output. Once a kill has landed in
the final scoring, the run may finish.
"""

import csv
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from imgcls_jax import open_run
from imgcls_jax.run_folder import checkpoints
from imgcls_jax.runtime import files

SCRIPT = """
from functools import partial
from imgcls_jax import Experiment, augment, main, models
model = partial(models.SimpleCNN, widths=(8, 16), hidden=32, dropout=0.2)
main(Experiment(data="fashion_mnist_sample", model=model, augment=augment.flip, epochs=6))
"""


def ending(run: Path) -> list:
    latest = checkpoints.read_progress(run / "checkpoints")
    rows = csv.DictReader((run / "metrics.csv").read_text().splitlines())
    last = checkpoints.load_weights(run / "checkpoints", latest.step)
    return [open_run(run).variables, last, [row | {"seconds": 0} for row in rows]]


def phase(run: Path, data: Path) -> str:
    if any(data.glob(f"decoded/*/*/{files.DRAFT}*")):
        return "writing the data cache"
    if any(run.glob(f"checkpoints/{files.DRAFT}*")):
        return "writing a checkpoint"
    if not (run / "log.txt").exists():
        return "starting"
    return "scoring" if "epoch 6/6" in (run / "log.txt").read_text() else "training"


def main(wanted: int, seconds: float, home: Path) -> None:
    (home / "script.py").write_text(SCRIPT)

    def start(run: Path, *flags: str) -> subprocess.Popen:
        command = [sys.executable, "script.py", "--out", run, "--checkpoint-minutes", "0.005"]
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        environment = os.environ | {"IMGCLS_DATA": str(home / "data")}
        return subprocess.Popen([*command, *flags], cwd=home, env=environment, **options)

    assert start(home / "unbroken").wait() == 0
    chance, phases, runs = random.Random(0), Counter(), 0
    while phases.total() < wanted:
        run, runs = home / f"run{runs}", runs + 1
        shutil.rmtree(home / "data/decoded")
        process = start(run)
        while not (run / files.LOCK).exists():
            time.sleep(0.01)
        life = chance.uniform(0, seconds / 5)
        while True:
            try:
                assert process.wait(life) == 0, process.stderr.read()
                break
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            phases[during := phase(run, home / "data")] += 1
            process = start(run, "--resume")
            process.stderr.readline()
            is_last = during == "scoring" or phases.total() >= wanted
            life = None if is_last else chance.uniform(0, seconds)
        np.testing.assert_equal(ending(run), ending(home / "unbroken"))
        print(f"{runs} runs ended the same, after {phases.total()} kills: {dict(phases)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]), float(sys.argv[2]), Path(scratch))
