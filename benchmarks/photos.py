"""`imgcls train` beside timm with scikit-learn, as whole processes, on class folders of JPEGs.

    python benchmarks/photos.py FOLDER [PYTHON_WITH_TIMM]

Each run starts with an empty data folder, so it decodes, compiles and computes everything.
Download the weights first, by running both once.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory


def timed(*command: object, **environment: str) -> tuple[str, float]:
    started = time.perf_counter()
    output = subprocess.check_output(
        list(map(str, command)), env=os.environ | environment, stderr=subprocess.DEVNULL, text=True
    )
    return output, time.perf_counter() - started


def main(folder: str, peer_python: str = sys.executable) -> None:
    peer = peer_python, Path(__file__).with_name("photos_timm.py"), folder
    for seed in range(3):
        with TemporaryDirectory() as scratch:
            run = Path(scratch, "run")
            train = sys.executable, "-m", "imgcls_jax", "train", folder, "--seed", seed, "--json"
            output, seconds = timed(*train, "--out", run, IMGCLS_DATA=f"{scratch}/data")
            result = json.loads(output)
            accuracy, peer_seconds = timed(*peer, run, HF_HUB_OFFLINE="1")
        print(
            f"seed {seed}: {result['test_accuracy']:.1%}, ECE {result['test_ece']:.1%} in "
            f"{seconds:.1f} s; timm {float(accuracy):.1%} in {peer_seconds:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
