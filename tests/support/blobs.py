"""Tiny pictures and volumes with a bright and a dark box on grey, and their masks."""

import nibabel
import numpy as np
from PIL import Image

TINY_UNET = {"name": "unet", "hidden": [8, 8]}
THRESHOLDS = """
import torch
from torch import nn


class Net(nn.Module):
    '''Calls bright pixels class 1, and dark ones class 2, until training moves its weights.'''

    def __init__(self, dimensions, channels, outputs):
        super().__init__()
        self.layer = getattr(nn, f"Conv{dimensions}d")(channels, outputs, 1)
        with torch.no_grad():
            slopes = torch.tensor([0, 20.0, -20])[:outputs] / channels
            self.layer.weight.copy_(slopes.view(-1, *[1] * (dimensions + 1)))
            self.layer.bias.copy_(torch.tensor([0, -14.0, 6])[:outputs])

    def forward(self, x):
        return self.layer(x)
"""


def case(size, seed, classes=2):
    """Grey levels and class numbers, each of this size."""
    rng, mask = np.random.default_rng(seed), np.zeros(size, np.uint8)
    for number in range(1, classes + 1):
        corner = [rng.integers(side // 2) for side in size]
        mask[tuple(slice(at, at + side // 3) for at, side in zip(corner, size, strict=True))] = (
            number
        )
    return (np.array([120, 220, 20])[mask] + rng.integers(20, size=size)).astype(np.uint8), mask


def folders(folder):
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    return folder / "images", folder / "masks"


def write_pictures(folder, count, seed=0, values=(0, 255), suffix="png", size=(24, 30)):
    """`values` has each class's value in the masks: a grey level or a colour."""
    images, masks = folders(folder)
    for number in range(count):
        pixels, mask = case(size, [seed, number], len(values) - 1)
        name = f"child{number // 2}_{number % 2}"
        Image.fromarray(pixels).save(images / f"{name}.png")
        Image.fromarray(np.array(values, np.uint8)[mask]).save(masks / f"{name}.{suffix}")


def write_volumes(folder, count, seed=0, size=(16, 12, 10), affine=None):
    images, masks = folders(folder)
    affine = np.eye(4) if affine is None else affine
    for number in range(count):
        pixels, mask = case(size, [seed, number])
        name = f"scan{number}.nii.gz"
        nibabel.Nifti1Image(4 * pixels.astype(np.int16) - 500, affine).to_filename(images / name)
        nibabel.Nifti1Image(mask, affine).to_filename(masks / name)


def recipe(folder, sites=("north", "south"), **task):
    """One tiny round of the network in `THRESHOLDS`, which is right from the start."""
    (folder / "net.py").write_text(THRESHOLDS)
    return {
        "rounds": 1,
        "precision": "fp32",
        "data": {"root": folder, "sites": {site: site for site in sites}},
        "task": {"kind": "segmentation", **task},
        "model": {"name": "net.py:Net"},
        "local": {"steps": 1, "lr": 1e-6},
    }
