"""What share of a self-supervised training step is augmentation, and what would Kornia's be?

Usage: python benchmarks/augmentation.py [--device cuda] [--models cnn resnet18 resnet50]

A step is BYOL on 128 random colour images of 32 pixels a side, in bf16 on a GPU, and else fp32.
Kornia is measured if it is installed, with the same crop, flip, colour jitter and grey.
"""

import argparse
import importlib.util
import time
from pathlib import Path
from statistics import median

import torch

from potluck.data.examples import Batch
from potluck.models.settings import ModelSettings
from potluck.tasks.selfsupervised.task import SelfSupervised
from potluck.tasks.vision.augmentation import DRAWS_PER_VIEW
from potluck.training.devices import Compute, keep_freed_memory
from potluck.training.memory_layouts import use_channels_last

TASK = SelfSupervised()
AGREED = {"inputs": {"column": "image", "channels": 3, "height": 32, "width": 32}}
REPEATS = 15


def milliseconds(work, device):
    """Wall time on a GPU, and otherwise CPU time."""
    clock, times = time.perf_counter if device.type == "cuda" else time.process_time, []
    for _ in range(REPEATS):
        start = clock()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(clock() - start)
    return 1000 * median(times)


def kornia_views():
    from kornia import augmentation

    return torch.nn.Sequential(
        augmentation.RandomResizedCrop((32, 32), cropping_mode="resample"),
        augmentation.RandomHorizontalFlip(),
        augmentation.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8),
        augmentation.RandomGrayscale(p=0.2),
    )


def training_step(name, pixels, compute):
    objective = TASK.objective(AGREED, ModelSettings(name=name), Path())
    model, batch = objective.build().to(compute.device), Batch(pixels, None, len(pixels))
    use_channels_last(model, lambda: objective.loss(model, batch))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    objective.before_fit(model)

    def step():
        optimizer.zero_grad()
        with compute.autocast():
            loss = objective.loss(model, batch)
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            objective.after_step(model)

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="+", default=["cnn"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    compute = Compute.choose(options.device, "auto")
    device = compute.device
    pixels = torch.randint(256, (128, 3, 32, 32), dtype=torch.uint8, device=device)
    images = torch.cat([pixels, pixels]) / 255

    ours = milliseconds(lambda: TASK.augment.apply(images, torch.rand(256, DRAWS_PER_VIEW)), device)
    print(f"Two views of each image: {ours:.2f} ms")
    if importlib.util.find_spec("kornia"):
        views = kornia_views()
        print(f"With Kornia: {milliseconds(lambda: views(images), device):.2f} ms")
    for name in options.models:
        step = milliseconds(training_step(name, pixels, compute), device)
        print(f"A step of {name}: {step:.1f} ms, of which views are {ours / step:.0%}")


if __name__ == "__main__":
    main()
