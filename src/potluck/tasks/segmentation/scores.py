"""A segmentation's loss, and its Dice and IoU for each case and class."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from potluck.core.errors import import_extra
from potluck.tasks.segmentation.classes import IGNORED


def dice_and_cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the soft Dice loss plus the cross-entropy, on all pixels that are not `IGNORED`.

    `logits` is [batch, classes, *sides], and `classes` is [batch, *sides]. Dice leaves out the
    background. It is taken over the whole batch, because one patch often lacks a class.
    """
    dice = import_extra("monai.losses", "imaging").DiceLoss(include_background=False, batch=True)
    log_chances, classes = logits.float().log_softmax(dim=1), classes.long()
    is_scored = (classes != IGNORED)[:, None]
    truth = torch.zeros_like(log_chances).scatter_(1, classes[:, None] * is_scored, 1) * is_scored
    cross_entropy = functional.nll_loss(log_chances, classes, ignore_index=IGNORED, reduction="sum")
    loss: Tensor = dice(log_chances.exp() * is_scored, truth)
    return loss + cross_entropy / is_scored.sum().clamp(min=1)


def score_names(classes: Sequence[str]) -> list[str]:
    """Name the scores that `score_case` may give. `classes` names the background first."""
    objects = classes[1:] if len(classes) > 2 else ()
    return ["dice", "iou", *(f"{kind}_{name}" for kind in ("dice", "iou") for name in objects)]


def score_case(
    truth: NDArray[np.uint8], predicted: NDArray[np.uint8], classes: Sequence[str]
) -> dict[str, float]:
    """Return one case's Dice and IoU: for each class, and as "dice" and "iou" their means.

    The masks hold class numbers. The background is not scored, and neither is a class that both
    masks lack. If there is only one class besides the background, only the means are given.
    """
    is_scored = truth != IGNORED
    truth, predicted = truth[is_scored], predicted[is_scored]
    shared, actual, called = (
        np.bincount(pixels, minlength=len(classes))
        for pixels in (truth[truth == predicted], truth, predicted)
    )
    total = actual + called
    if not (present := [number for number in range(1, len(classes)) if total[number]]):
        return {}
    by_class = {
        "dice": 2 * shared[present] / total[present],
        "iou": shared[present] / (total - shared)[present],
    }
    scores = {kind: float(values.mean()) for kind, values in by_class.items()}
    for kind, values in by_class.items() if len(classes) > 2 else ():
        names = (f"{kind}_{classes[number]}" for number in present)
        scores |= zip(names, values.tolist(), strict=True)
    return scores
