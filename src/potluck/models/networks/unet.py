"""A U-Net for flat images and volumes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

LOGIT_GAIN = 4
"""The factor on the outputs. MONAI's U-Net normalises its logits just before its last layer.

Without a factor, it takes hundreds of steps just to become confident, and a short run calls much of
the background an object.
"""


class UNet(nn.Module):
    """MONAI's residual U-Net, for images whose values lie from 0 to 1.

    `hidden` has the channels of each level. `strides` has the factors by which each axis shrinks
    from one level to the next. The outputs are a logit for each class at each pixel.
    """

    def __init__(
        self,
        dimensions: int,
        channels: int,
        outputs: int,
        hidden: Sequence[int],
        strides: Sequence[Sequence[int]],
    ) -> None:
        from monai.networks.nets.unet import UNet as ResidualUNet  # which takes seconds to import

        super().__init__()
        per_axis: Any = strides  # MONAI takes a stride for each axis, but its types do not say so
        self.unet = ResidualUNet(
            dimensions, channels, outputs, hidden, per_axis, num_res_units=2, act="leakyrelu"
        )

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.unet(4 * x - 2)  # roughly centred, with a spread near 1
        return LOGIT_GAIN * logits
