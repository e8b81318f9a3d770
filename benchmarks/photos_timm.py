"""The job of `imgcls train` in timm and scikit-learn, as the peer of photos.py.

    python photos_timm.py FOLDER RUN

It takes its network, its image size and its split from RUN, and prints its test accuracy. It saves
nothing and draws nothing.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegression

BATCH = 16


def main(folder: Path, run: Path) -> None:
    config, split = (json.loads((run / x).read_text()) for x in ("config.json", "split.json"))
    side, paths = config["preprocessing"]["image_shape"][0], sorted(folder.glob("*/*.jpg"))
    model = timm.create_model(
        config["pretrained"]["source"].removeprefix("timm/"), True, num_classes=0, img_size=side
    ).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[name]) for name in ("mean", "std"))

    def decode(path: Path) -> np.ndarray:
        image = Image.open(path)
        image.draft(None, (side, side))
        return np.asarray(ImageOps.fit(image.convert("RGB"), (side, side), Image.BILINEAR))

    with ThreadPoolExecutor() as pool:
        pixels = torch.from_numpy(np.stack(list(pool.map(decode, paths))))
    has_bfloat16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    with torch.inference_mode(), torch.autocast("cpu", enabled=has_bfloat16):
        batches = (((x / 255 - mean) / std).permute(0, 3, 1, 2) for x in pixels.split(BATCH))
        features = torch.cat([model(batch) for batch in batches]).float().numpy()
    labels = np.array([path.parent.name for path in paths])
    is_test = np.isin([str(path.relative_to(folder)) for path in paths], split["test_ids"])
    head = LogisticRegression(alpha=10).fit(features[~is_test] / features.std(), labels[~is_test])
    print(head.score(features[is_test] / features.std(), labels[is_test]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
