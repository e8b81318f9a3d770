"""Train and predict on more photographs than fit in memory, under a cap of 4 GB.

    python benchmarks/large_data.py PHOTOS SCRATCH 10000 100000

PHOTOS is a folder of class folders of JPEGs. They are copied, each copy with other bytes after its
end so that none counts as a duplicate. SCRATCH needs 240 kB of disk for each image.
"""

import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

CAP = 4 * 10**9
# The model is as light as can be, so that the time is the data's.
SCRIPT = """
import flax.linen as nn
from imgcls_jax import Experiment, layers, main

class Patches(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, *, train):
        x = nn.relu(layers.Conv(16, (3, 3), strides=2)(images[:, ::8, ::8]))
        return layers.Dense(self.num_classes)(x.mean((1, 2)))

main(Experiment(data="photos", model=Patches, image_size=256, batch_size=64, epochs=2))
"""


def measure(name: str, home: Path, *command: str) -> None:
    started = time.perf_counter()
    with (home / f"{name}.txt").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *command],
            cwd=home,
            env=os.environ | {"IMGCLS_DATA": str(home / "data")},
            stdout=output,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP)),
        )
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(f"{name}: {time.perf_counter() - started:.0f} s, {usage.ru_maxrss / 1024:,.0f} MiB")


def main(photos: Path, scratch: Path, counts: list[int]) -> None:
    originals = [(path.parent.name, path.read_bytes()) for path in sorted(photos.glob("*/*.jpg"))]
    for count in counts:
        (home := scratch.absolute() / str(count)).mkdir(parents=True)
        for number in range(count):
            label, content = originals[number % len(originals)]
            (home / "photos" / label).mkdir(parents=True, exist_ok=True)
            (home / "photos" / label / f"{number}.jpg").write_bytes(content + b"%d" % number)
        (home / "script.py").write_text(SCRIPT)
        print(f"{count:,} photographs", flush=True)
        measure("train", home, "script.py", "--out", "run")
        measure("predict", home, "-m", "imgcls_jax", "predict", "run", "photos")
        assert len((home / "predict.txt").read_text().splitlines()) == count + 1
        shutil.rmtree(home)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), [int(count) for count in sys.argv[3:]])
