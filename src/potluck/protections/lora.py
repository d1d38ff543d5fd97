"""Average LoRA adapters by their products, under any strategy that averages changes.

An adapter is a product B·A of two factors, and the mean of B times the mean of A is not the mean of
B·A. Here the coordinator takes the best approximation of the mean of B·A at the adapter's rank, by
SVD, as FlexLoRA does (Bai et al. 2024, arXiv:2402.11505). It differs from FlexLoRA in one way: of
all factors with that product, it picks those nearest to the plain means. A strategy's momentum and
control variates then keep their meaning from round to round.

Some sites may have a lower rank. Each gets the best approximation of the shared adapter at its own
rank, as in FlexLoRA. But the coordinator then adds the site's change to B·A to the whole adapter,
where FlexLoRA averages the site's product itself. The part of the adapter that a site was not sent
therefore stays, and does not shrink in every round.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from potluck.core.errors import InputError
from potluck.core.messages import Message
from potluck.core.reducers import Gather, Mean
from potluck.core.steps import Outcome, Reducer, StepSpec
from potluck.core.weights import Weights
from potluck.models.huggingface.adapters import is_lora_factor
from potluck.protections.base import Arguments, CallRequest, ProtectedRound, Protection


class LoraAggregation(Protection):
    """Combines one step's updates so that each LoRA adapter gets the sites' mean product B·A."""

    name = "lora"

    def __init__(self, step: StepSpec, site_ranks: Mapping[str, int] | None = None) -> None:
        """Wrap `step`. `site_ranks` holds the rank of each site that has a lower one."""
        self._step = step
        self._site_ranks = site_ranks or {}

    def wraps(self, step: StepSpec) -> bool:
        return step.name == self._step.name

    def call(
        self, fed: ProtectedRound, request: CallRequest, inner: Callable[[CallRequest], Outcome]
    ) -> Outcome:
        _require_both_factors(fed.global_weights)
        (field,) = request.step.fields_with("update")
        start, gather = fed.global_weights, _GatherForMean()
        ranks = {site: self._site_ranks[site] for site in request.sites if site in self._site_ranks}
        by_rank = {rank: reduce_rank(start, rank) for rank in set(ranks.values())}
        starts = {site: by_rank[rank] for site, rank in ranks.items()}
        if starts:
            request, gather = _with_own_starts(request, start, starts), _GatherAnyRank(start)
        out = inner(replace(request, reducers={**request.reducers, field: gather}))
        updates = [out[field][site] for site in out.sites]
        shares = [Mean().finish(out.weights[site], out.weight) for site in out.sites]
        update = average_products(start, updates, shares, [starts.get(s, start) for s in out.sites])
        return replace(out, fields={**out.fields, field: update})


class _GatherForMean(Gather):
    """Gathers the updates unmixed, but validates a real site's update as `Mean` would."""

    def validate(self, value: Message) -> tuple[Reducer, Message]:
        return Mean(), value


class _GatherAnyRank(_GatherForMean):
    """Gathers updates whose shapes differ between sites.

    A real coordinator compares each one's shapes with those of the weights that its site was sent.
    """

    def __init__(self, start: Weights) -> None:
        super().__init__()
        self._names = set(start)

    def validate(self, value: Message) -> tuple[Reducer, Message]:
        if not (isinstance(value, Weights) and set(value) == self._names):
            raise ValueError("it is no update to this model")
        return Gather(), value


def _with_own_starts(
    request: CallRequest, shared: Weights, starts: Mapping[str, Weights]
) -> CallRequest:
    """Return a call that sends each site in `starts` those weights, in place of the `shared`."""
    names = [name for name, value in request.send.items() if value is shared]
    if not names:
        raise InputError(
            "model.lora.site_ranks needs a strategy that sends state.weights to its sites. "
            "Remove it, or use fedavg."
        )

    def each(site: str) -> Arguments:
        return {**dict.fromkeys(names, starts.get(site, shared)), **request.each(site)}

    others = {name: value for name, value in request.send.items() if name not in names}
    return replace(request, send=others, each=each)


def _require_both_factors(shared: Weights) -> None:
    expected = {name.replace(".lora_A.", ".lora_B.") for name in shared if ".lora_A." in name}
    if expected != {name for name in shared if ".lora_B." in name}:
        raise InputError(
            'model.lora.average = "products" needs both factors of an adapter, and '
            'personal.private keeps one at the sites. Set it to "factors".'
        )


def reduce_rank(weights: Weights, rank: int) -> Weights:
    """Return the weights with each adapter replaced by its best approximation at a lower rank."""
    reduced: dict[str, Tensor] = {}
    for down, up in _factor_names(weights):
        if rank < len(a := weights[down]):
            reduced[up], reduced[down] = _factorize(weights[up], a, a[:rank])
    return weights | Weights(reduced) if reduced else weights


def average_products(
    start: Weights,
    deltas: Sequence[Weights],
    shares: Sequence[float],
    site_starts: Sequence[Weights] | None = None,
) -> Weights:
    """Return the change to `start` that averages the sites' `deltas`, weighted by `shares`.

    Each adapter's product B·A moves by the sites' mean change to it. Every other tensor moves to
    its plain mean. `site_starts` holds the weights that each delta is a change to: `start` itself,
    which is the default, or a result of `reduce_rank`.
    """
    sites = list(zip(site_starts or [start] * len(deltas), deltas, shares, strict=True))
    mean, factors = start.zeros(), Weights({n: t for n, t in start.items() if is_lora_factor(n)})
    for own, delta, share in sites:
        # The factors of a lower rank have no plain mean with the others, and count as unchanged.
        whole = delta if own is start else delta | factors.zeros()
        mean = mean + share * whole.typed_like(mean)
    changes: dict[str, Tensor] = {}
    for down, up in _factor_names(start):
        terms = [(share * (own[up] + d[up]), own[down] + d[down]) for own, d, share in sites]
        for own, _, share in sites:
            if own is not start:  # give back what the reduction to its rank took away
                terms += [(share * start[up], start[down]), (-share * own[up], own[down])]
        ups, downs = zip(*terms, strict=True)
        b, a = _factorize(torch.cat(ups, dim=1), torch.cat(downs), start[down] + mean[down])
        changes |= {up: b - start[up], down: a - start[down]}
    return mean | Weights(changes)


def _factor_names(weights: Weights) -> list[tuple[str, str]]:
    """Return the names of A and of B for each adapter."""
    return [(name, name.replace(".lora_A.", ".lora_B.")) for name in weights if ".lora_A." in name]


def _factorize(ups: Tensor, downs: Tensor, near: Tensor) -> tuple[Tensor, Tensor]:
    """Return B and A whose product is the truncated SVD of `ups @ downs`, with A near `near`.

    A convolution's factors have two more axes, for its kernel. B's kernel is 1 by 1.
    """
    if near.ndim > 2:
        b, a = _factorize(ups.flatten(1), downs.flatten(1), near.flatten(1))
        return b[..., None, None], a.reshape(near.shape)
    left, left_rest = torch.linalg.qr(ups)
    right, right_rest = torch.linalg.qr(downs.T)
    u, values, vh = torch.linalg.svd(left_rest @ right_rest.T, full_matrices=False)
    rank = len(near)
    b, a = left @ (u[:, :rank] * values[:rank]), vh[:rank] @ right.T
    rotation_left, _, rotation_right = torch.linalg.svd(near @ a.T, full_matrices=False)
    rotation, scale = rotation_left @ rotation_right, near.norm() / rank**0.5
    return b @ rotation.T / scale, scale * rotation @ a
