"""A small network for the digits, which takes as long over a training batch as PACE says."""

import os
import time

from torch import nn


class Paced(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, images):
        if self.training:
            time.sleep(float(os.environ.get("PACE", 0)))
        return super().forward(images)
