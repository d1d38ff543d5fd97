"""How well do pretrained backbones classify photographs that five skewed sites hold?

Usage: python benchmarks/backbones.py PHOTOS MODEL [frozen|lora|full] [--seeds N] [--baselines]

PHOTOS has a folder for each class. The manual's figures are for 1,000 of TensorFlow's flower photos
(https://www.tensorflow.org/datasets/catalog/tf_flowers), shrunk to 288 pixels. Every fifth
photograph is a test image, and the rest are divided among the sites by Dirichlet(0.5).

Each run has Potluck's defaults. Its CPU time includes a frozen model's features only if the cache
lacks them, so point POTLUCK_CACHE at an empty folder. After the first run, the code in the model's
README is run in a process that cannot import Potluck, and its logits are compared with Potluck's.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import potluck
from potluck.engine.results.models import TrainedModel

WAYS = {"frozen": {"freeze": True}, "lora": {"lora": {"rank": 8}}, "full": {}}
COMPARED_IMAGES = 5


def split_photos(photos, folder):
    """Copy the photographs into the folders `train` and `test`."""
    for number, path in enumerate(sorted(photos.glob("*/*"))):
        target = folder / ("train" if number % 5 else "test") / path.parent.name
        target.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)


def cpu_seconds():
    return sum(os.times()[:4])


def export_difference(run, folder):
    """Return the largest difference between the logits of Potluck and of the README's code."""
    (sample := folder / "sample").mkdir()
    for number, path in enumerate(sorted(folder.glob("test/*/*"))[::40][:COMPARED_IMAGES]):
        shutil.copy(path, sample / f"{number}{path.suffix}")
    model = TrainedModel.open(run)
    model.export(export := folder / "export")
    rows = model.read(str(sample), {})
    expected = model.learner.objective.forward_rows(model.loaded, rows, torch.device("cpu"))

    code = re.search("```python\n(.*?)```", (export / "README.md").read_text(), re.DOTALL)[1]
    program = (
        "import sys\nsys.modules['potluck'] = None\nfor path in sys.argv[2:]:\n"
        "    exec(sys.argv[1].replace('image.jpg', path))\n    print(outputs[0].tolist())"
    )
    command = [sys.executable, "-c", program, code, *sorted(sample.iterdir())]
    lines = subprocess.run(command, cwd=export, capture_output=True, check=True).stdout.splitlines()
    return (torch.tensor(list(map(json.loads, lines))) - expected).abs().max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("model")
    parser.add_argument("way", nargs="?", choices=WAYS, default="frozen")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--baselines", action="store_true")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        split_photos(options.photos, folder := Path(scratch))
        partition = {"by": "dirichlet", "alpha": 0.5, "sites": 5}
        data = {"root": folder, "path": "train", "test": "test", "validation": 0}
        recipe = {
            "data": data | {"partition": partition},
            "task": {"kind": "classification"},
            "model": {"name": options.model} | WAYS[options.way],
            "evaluate": {"rounds": []},
        }
        for seed in range(options.seeds):
            out, start = folder / f"run-{seed}", cpu_seconds()
            result = potluck.run(recipe, seed=seed, out=out, workers=1, baselines=options.baselines)
            figures = {"seed": seed, "accuracy": result.metrics["accuracy"]}
            for name, metrics in result.summary.get("baselines", {}).items():
                figures[name] = metrics["accuracy"]
            figures["cpu_seconds"] = round(cpu_seconds() - start)
            figures["bytes_up"] = result.summary["bytes_up"]
            print(json.dumps(figures), flush=True)
            if seed == 0:
                print(f"The export's logits differ by {export_difference(out, folder):.1e}.")


if __name__ == "__main__":
    main()
