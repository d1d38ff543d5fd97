"""The contrastive loss: summarise the synthetic set as near sites do, and unlike far ones."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.nn import functional


def peers(
    ranking: Sequence[str], neighbours: Collection[str], present: Collection[str], cap: int
) -> tuple[list[str], list[str]]:
    """A site's positives and negatives among those present. Its ranking starts with itself."""
    others = [site for site in ranking[1:] if site in present]
    positives = [site for site in others if site in neighbours][:cap]
    return positives, [site for site in others[-cap:] if site not in neighbours]


def contrastive_loss(own: Tensor, near: Tensor, far: Tensor, temperature: float) -> Tensor:
    """`own` and `near`, the positives' mean, are [records, width]. `far` has one for each site."""
    likeness = functional.cosine_similarity(own.float(), torch.cat([near[None], far]), dim=-1)
    return -(likeness / temperature).log_softmax(dim=0)[0].mean()
