"""Folders like those that timm saves, with seeded weights.

models/timm.json has the names and shapes that timm 1.1 gives small members of each family, and its
logits for these weights and IMAGES. The ViTs' position embeddings are for another size.
"""

import json
import math
from pathlib import Path

import numpy as np
import safetensors.numpy

IMAGES = np.random.default_rng(0).random((2, 96, 64, 3), np.float32)
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
MEMBERS = json.loads((Path(__file__).parent / "models" / "timm.json").read_text())


def seeded(shapes):
    random, weights = np.random.default_rng(0), {}
    for name, shape in sorted(shapes.items()):
        values = random.random(shape, np.float32) - 0.5
        if name.endswith("weight") and len(shape) > 1:
            weights[name] = values * (12 / math.prod(shape[1:])) ** 0.5
        else:
            weights[name] = values / 2 + name.endswith(("weight", "var", "gamma"))
    return weights


def write_member(folder, architecture, **config):
    folder.mkdir(parents=True, exist_ok=True)
    weights = seeded(MEMBERS[architecture]["shapes"])
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    own = {"input_size": [3, 32, 48], "mean": MEAN, "std": STD, "license": "apache-2.0"}
    config = {"architecture": architecture, "pretrained_cfg": own} | config
    (folder / "config.json").write_text(json.dumps(config))
    return folder
