"""Measure the peak memory of one round over few and over many photographs.

PHOTOS is a folder with a subfolder of photographs for each class, such as TensorFlow's flower
photos (https://www.tensorflow.org/datasets/catalog/tf_flowers). Links repeat them until there are
enough. Potluck decodes and caches each link as a photograph of its own.

    python benchmarks/image_memory.py PHOTOS
"""

import argparse
import os
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path

RECIPE = """\
rounds = 1
device = "cpu"

[data]
path = "photos"
partition = { by = "iid", sites = 2 }

[task]
kind = "classification"
image_size = 224

[model]
name = "lenet"
"""


def peak_usage(photos, count):
    """Return the peak resident MiB and the CPU seconds of a run on `count` photographs."""
    with tempfile.TemporaryDirectory() as folder:
        for number, photo in zip(range(count), cycle(photos)):
            link = Path(folder, "photos", photo.parent.name, f"{number}{photo.suffix}")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(photo)
        Path(folder, "recipe.toml").write_text(RECIPE)
        command = [sys.executable, "-m", "potluck", "run", "recipe.toml", "--workers", "1"]
        child = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(f"The run on {count} photographs failed.")
        return usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[2000, 20_000])
    options = parser.parse_args()
    photos = sorted(options.photos.resolve().glob("*/*.jpg"))
    for count in options.counts:
        memory, seconds = peak_usage(photos, count)
        print(f"{count:,} photographs: peak {memory:,.0f} MiB, {seconds:.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()
