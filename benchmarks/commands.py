"""Time every command on a folder of JPEG files, each as a whole process, as a user would run it.

python benchmarks/commands.py DATA
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from imgcls_jax.runtime.text import table


def time_commands(data: Path, /) -> None:
    source, imgcls = str(data.absolute()), ("-m", "imgcls_jax")
    train = ("-m", "experiments.quickstart", "--epochs", "1")
    commands = {
        "--help": (*imgcls, "--help"),
        "inspect, with decoding": (*imgcls, "inspect", source),
        "inspect again": (*imgcls, "inspect", source),
        "audit": (*imgcls, "audit", source, "--skip-bad"),
        "quickstart, one epoch": (*train, "--data", source, "--skip-bad", "--out", "run"),
        "evaluate": (*imgcls, "evaluate", "run"),
        "predict": (*imgcls, "predict", "run", source, "--skip-bad"),
        "embed": (*imgcls, "embed", "run", source, "--skip-bad"),
        "explain": (*imgcls, "explain", "run", str(next(data.absolute().rglob("*.jpg")))),
        "pack": (*imgcls, "pack", source, "packed", "--skip-bad"),
        "export": (*imgcls, "export", "run", "exported"),
        "export --onnx": (*imgcls, "export", "run", "onnx", "--onnx"),
        "export --int8": (*imgcls, "export", "run", "int8", "--int8"),
        "compare": (*imgcls, "compare", "run"),
    }
    rows = [("Command", "Seconds")]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"IMGCLS_DATA": f"{folder}/data"}  # so no cache is warm
        for name, arguments in commands.items():
            started = time.perf_counter()
            command = [sys.executable, *arguments]
            subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
            rows.append((name, f"{time.perf_counter() - started:.1f}"))
    print(table(rows))


if __name__ == "__main__":
    tyro.cli(time_commands, description=__doc__)
