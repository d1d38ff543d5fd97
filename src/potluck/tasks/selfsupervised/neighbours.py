"""Classify features by a weighted vote of their nearest labelled neighbours."""

import torch
from torch import Tensor
from torch.nn import functional

TEMPERATURE = 0.1
SIMILARITIES_AT_ONCE = 2**23


def vote(
    features: Tensor, bank: Tensor, classes: Tensor, neighbours: int, selves: Tensor | None = None
) -> Tensor:
    """The class with the largest sum of exp(cosine / 0.1) among each row's nearest in the bank.

    If the rows are in the bank too, `selves` gives their places, and none votes for itself.
    """
    features, bank = functional.normalize(features), functional.normalize(bank)
    neighbours = min(neighbours, len(bank) - (selves is not None))
    count, winners = int(classes.max()) + 1, []
    for rows in torch.arange(len(features)).split(max(1, SIMILARITIES_AT_ONCE // len(bank))):
        with torch.autocast(bank.device.type, enabled=False):
            cosines = features[rows] @ bank.T
        if selves is not None:
            cosines[torch.arange(len(rows)), selves[rows]] = -torch.inf
        nearest, places = (part.cpu() for part in cosines.topk(neighbours, sorted=False))
        scores = torch.zeros(len(rows), count)
        scores.scatter_add_(1, classes[places], (nearest / TEMPERATURE).exp())
        winners.append(scores.argmax(1))
    return torch.cat(winners)
