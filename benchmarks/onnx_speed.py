"""Race a run's model.onnx against the same network exported from PyTorch, in ONNX Runtime.

    python benchmarks/onnx_speed.py RUN NETWORK PEER_PYTHON

NETWORK is the run's: an experiment's name, such as cifar10_vgg, or timm/NAME. The peer's file also
takes uint8 images with channels last. It is made by each of PyTorch's two exporters, and the faster
counts. Its weights are random, which does not change the time.
"""

import json
import os
import statistics
import subprocess
import sys
import timeit
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 8  # for each file and batch size


def export_from_pytorch(folder: Path, name: str, shape: list, classes: int, layers: list) -> None:
    import torch

    sys.path += [str(ROOT / "imgcls_jax/benchmark"), str(ROOT / "benchmarks/gpu")]
    if name.startswith("timm/"):
        size = {"img_size": shape[:2]} if "vit" in name else {}
        network = import_module("timm").create_model(name[5:], num_classes=classes, **size)
    elif name == "cifar10_fast":
        network = import_module("airbench").Network((64, 256, 256))
    else:
        make_layers = import_module("torch_layers").make_layers
        network = torch.nn.Sequential(*make_layers(layers, True))

    class Scaled(torch.nn.Sequential):
        def forward(self, images: torch.Tensor) -> torch.Tensor:
            return super().forward(images.permute(0, 3, 1, 2).float() / 255)

    model, images = Scaled(network), torch.zeros(2, *shape, dtype=torch.uint8)
    model(images)  # gives the lazy layers their sizes
    options = {"input_names": ["images"], "dynamic_axes": {"images": {0: "n"}}, "opset_version": 20}
    for dynamo in (True, False):
        torch.onnx.export(model.eval(), images, folder / f"{dynamo}.onnx", dynamo=dynamo, **options)


def race(run_folder: str, name: str, peer_python: str, folder: Path) -> None:
    import onnxruntime

    from imgcls_jax import export, open_run
    from imgcls_jax.benchmark.networks import describe_for_peers

    run = open_run(run_folder)
    classes, layers = len(run.class_names), None
    if not name.startswith("timm/") and name != "cifar10_fast":
        experiment = import_module(f"experiments.{name}").experiment
        layers = describe_for_peers(experiment, classes)["layers"]
    job = json.dumps([name, run.image_shape, classes, layers])
    subprocess.run([peer_python, __file__, folder, job], check=True, stdout=subprocess.DEVNULL)
    export(run, folder / "ours", onnx=True)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # they take turns
    paths = [folder / "ours/model.onnx", *folder.glob("*.onnx")]
    sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
    for count in (1, 256):
        given = {
            "images": np.random.default_rng(0).integers(
                256, size=(count, *run.image_shape), dtype=np.uint8
            )
        }

        def turn(given: dict = given) -> list[float]:
            return [timeit.timeit(lambda x=x: x.run(None, given), number=1) for x in sessions]

        turns = [turn() for _ in range(max(3, round(SECONDS / max(turn()))))]
        ours, *peers = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
        print(f"{name}, {count}: {ours:.3f} ms against {min(peers):.3f}; {min(peers) / ours:.2f}x")


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if len(sys.argv) == 3:
        export_from_pytorch(Path(sys.argv[1]), *json.loads(sys.argv[2]))
    else:
        with TemporaryDirectory() as scratch:
            race(*sys.argv[1:], Path(scratch))
