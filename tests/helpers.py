"""Small data sets and models that tests make for themselves."""

import io
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from imgcls_jax import Experiment, models
from imgcls_jax.runtime import devices

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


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


def tiny_experiment(data, **changes):
    model = partial(models.SimpleCNN, widths=(8,), hidden=16, dropout=0.1)
    settings = {"model": model, "batch_size": 16, "epochs": 5, "learning_rate": 0.02}
    return Experiment(data=str(data), **settings | changes)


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
