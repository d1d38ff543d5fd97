"""Tiny images of two classes, striped across or down, and a self-supervised recipe for them."""

import numpy as np
from PIL import Image

from potluck.engine.recipes.reading import overlay

ENCODER = """
from torch import nn


class Net(nn.Sequential):
    def __init__(self):
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()
        super().__init__(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten())
"""


def stripes(count, seed=0):
    """Pixels of [count, 8, 8, 3], and labels."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    pixels = rng.integers(60, size=(count, 8, 8, 3), dtype=np.uint8)
    pixels[labels == 0, ::2] += 150
    pixels[labels == 1, :, ::2] += 150
    return pixels, labels


def write_folder(folder, count, seed=0, labelled=True):
    for number, (pixels, label) in enumerate(zip(*stripes(count, seed), strict=True)):
        path = folder / (("across", "down")[label] if labelled else "") / f"{number:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def write_sites(folder):
    """Returns a function from changes to a recipe's settings."""
    folder.mkdir(exist_ok=True)
    for seed, (name, count) in enumerate(
        {"north": 20, "south": 30, "west": 25, "test": 16}.items()
    ):
        pixels, labels = stripes(count, seed)
        np.savez(folder / f"{name}.npz", x=pixels, y=labels)
    (folder / "net.py").write_text(ENCODER)
    tables = {
        "rounds": 3,
        "device": "cpu",
        "data": {
            "root": str(folder),
            "sites": {name: f"{name}.npz" for name in ("north", "south", "west")},
        },
        "task": {"kind": "self-supervised", "projector": [8, 4], "neighbours": 3},
        "model": {"name": "net.py:Net"},
        "local": {"batch_size": 8, "steps": 2},
        "evaluate": {"rounds": []},
    }
    return lambda **changes: overlay(tables, changes)
