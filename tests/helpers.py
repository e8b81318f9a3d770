"""Small data sets and models that tests make for themselves."""

import csv
import io
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image

from imgcls_jax import Experiment, models, run
from imgcls_jax.errors import Interrupted
from imgcls_jax.runtime import devices
from imgcls_jax.training import epoch_runner

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


CLASSES = ("cat", "dog", "fox")
# Picture n is of class n % 3, which is its brightest colour. Like photographs, they are smooth.
PICTURES = (
    noise(36, 8, 8, 3) // 16
    + np.uint8([[180, 60, 20], [20, 180, 60], [60, 20, 180]] * 12)[:, None, None]
)


def encode(pixels, format="PNG", **options):
    file = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file, format, **options)
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_photos(folder, each=20, colours=COLOURS, seed=0):
    """A folder of class folders of noisy 8x8 patches of colour, no two alike."""
    random = np.random.default_rng(seed)
    for name, colour in colours.items():
        for number in range(each):
            pixels = np.add(colour, random.integers(-40, 40, (8, 8, 3))).astype(np.uint8)
            write(folder / name / f"{seed}_{number}.png", encode(pixels))
    return folder


def write_pictures(folder, pattern, numbers=range(36)):
    for n in numbers:
        name = pattern.format(n=n, label=CLASSES[n % 3], part=1 + n // 18)
        write(folder / name, encode(PICTURES[n]))
    return folder


def write_scans(folder):
    """train/ and val/, of 16-bit files that use 12 bits. A class is the place of a stripe."""
    for number in range(60):
        pixels = noise(8, 8, seed=number).astype(np.uint16) * 4
        pixels[3 * (number % 3) :][:2] += 3000
        side = "train" if number < 48 else "val"
        write(folder / side / "abc"[number % 3] / f"{number}.png", encode(pixels))
    return folder


def write_table(path, *rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def tiny_experiment(data, **changes):
    model = partial(models.SimpleCNN, widths=(8,), hidden=16, dropout=0.1)
    settings = {"model": model, "batch_size": 16, "epochs": 5, "learning_rate": 0.02}
    return Experiment(data=str(data), **settings | changes)


def stop_at(step, experiment, out, monkeypatch):
    """Press Ctrl-C while that step is under way."""
    run_epoch = epoch_runner.EpochRunner.run_epoch

    def pressing(self, state, sums, should_pause):
        def ask(done):
            if done == step - 1:
                signal.raise_signal(signal.SIGINT)
            return should_pause(done)

        return run_epoch(self, state, sums, ask)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(epoch_runner, "SECONDS_PER_CALL", 0)
        patch.setattr(epoch_runner.EpochRunner, "run_epoch", pressing)
        run(experiment, out)


def accelerator_route():
    return devices.compile_for(replace(devices.target(), accelerator=True))


def python(*args, **options):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def start_python(*args, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *map(str, args)], text=True, **pipes | options)


def wait_for(condition, *processes):
    while not condition():
        for process in processes:
            assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def without_times(history):
    return [row | {"seconds": 0} for row in history]
