"""The coordinator's side of ATC's rounds: what it sends to sites, and how it uses their replies.

Each function that calls the sites is given the step of `ATC` that they are to run.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from potluck.core.messages import Message
from potluck.core.steps import Federation, Reply
from potluck.core.strategy import State
from potluck.core.weights import Weights
from potluck.strategies.atc.clustering import CosineDistances, mean_model, mix_updates
from potluck.strategies.atc.contrast import choose_peers
from potluck.strategies.atc.neighbors import find_neighbors
from potluck.strategies.atc.replies import has_shape, is_count, is_loss, is_update_of, valid_replies
from potluck.strategies.atc.settings import AssignSettings, ContrastSettings
from potluck.strategies.atc.state import (
    mark_briefed,
    pretext_weights,
    site_arguments,
    site_model,
    stored_model,
)
from potluck.strategies.atc.warmup import discard_warmup_updates

SiteStep: TypeAlias = Callable[..., Reply]


def assign_round(
    state: State, fed: Federation, pretrain: SiteStep, settings: AssignSettings, outsiders: float
) -> State:
    """Pretrain the sites on one pretext task, and give each model its cluster's mean update."""
    tasks = settings.tasks
    task = tasks[fed.rng("task").integers(len(tasks)) if fed.round > 1 else 0]
    if not state.spare:
        initial = fed.setup.build().named_parameters()
        trained = Weights({name: p.detach() for name, p in initial if p.requires_grad})
        state = state.replace(spare=pretext_weights(trained, *tasks))
    shared = state.weights | pretext_weights(state.spare, task)
    out = fed.call(
        pretrain,
        fed.sample(),
        send={"task": task},
        each=lambda site: {"weights": stored_model(state, site).only(shared)},
    )
    replies = valid_replies(out, delta=is_update_of(shared), examples=is_count)
    updates, examples = replies["delta"], replies["examples"]
    clusters = CosineDistances.between(updates).clusters(settings._cluster_count(len(updates)))
    models = dict(state.models)
    for cluster in clusters:
        change = mix_updates(updates, examples, cluster, outsiders)
        for site in cluster:
            model = stored_model(state, site)
            models[site] = model | (model.only(shared) + change)
    mean = mean_model(models)
    return state.replace(
        weights=mean.only(state.weights),
        spare=mean.only(state.spare),
        models=models,
        clusters=[*state.clusters, {"round": fed.round, "task": task, "clusters": clusters}],
    )


def gather_summaries(
    state: State, fed: Federation, prepare: SiteStep
) -> tuple[State, dict[str, Tensor]]:
    """Return the next state, and each sampled site's summaries of the synthetic set."""
    out = fed.call(prepare, fed.sample(), each=partial(site_arguments, state))
    records, _, width = state.synthetic["hidden"].shape
    summaries = valid_replies(out, summaries=has_shape(records, width))["summaries"]
    return mark_briefed(state, summaries), {site: z.float() for site, z in summaries.items()}


def gather_updates(
    state: State, fed: Federation, train: SiteStep, summaries: Mapping[str, Tensor], max_peers: int
) -> tuple[State, dict[str, Weights], dict[str, int]]:
    """Train sites on their tasks, and return the next state, the updates and their example counts.

    The sites that sent `summaries` train. Without the contrastive loss there are no summaries, and
    the round's sampled sites train.
    """

    def arguments_for(site: str) -> dict[str, Message]:
        arguments = site_arguments(state, site)
        if summaries and site in state.rankings:
            ranking, neighbors = state.rankings[site]
            near, far = choose_peers(ranking, neighbors, summaries, max_peers)
            if near and far:
                arguments["near"] = torch.stack([summaries[peer] for peer in near]).mean(0)
                arguments["far"] = torch.stack([summaries[peer] for peer in far])
        return arguments

    cohort = list(summaries) or fed.sample()
    out = fed.call(train, cohort, send={"last_round": fed.setup.rounds}, each=arguments_for)
    checks = {"delta": is_update_of(state.weights), "examples": is_count, "contrast": is_loss}
    updates, examples, losses = valid_replies(out, **checks).values()
    for site, loss in losses.items():
        if loss is not None:
            fed.log("contrastive_loss", loss, site)
    return mark_briefed(state, updates), updates, examples


def mix_with_neighbors(
    state: State,
    fed: Federation,
    updates: Mapping[str, Weights],
    examples: Mapping[str, int],
    settings: ContrastSettings,
    outsiders: float,
) -> State:
    """Move each site's model by the mean update of its nearest sites."""
    state, found = find_neighbors(settings, state, fed.setup, updates)
    state, updates = discard_warmup_updates(state, fed.setup, updates)
    models, rankings, neighbor_distances = dict(state.models), dict(state.rankings), {}
    for site, (ranking, neighbors) in found.items():
        change = mix_updates(updates, examples, neighbors, outsiders)
        models[site] = site_model(state, site) + change
        rankings[site] = [list(ranking), neighbors]
        neighbor_distances[site] = {peer: round(ranking[peer], 4) for peer in neighbors[1:]}
    return state.replace(
        weights=mean_model({site: model.only(state.weights) for site, model in models.items()}),
        models=models,
        rankings=rankings,
        neighbours=[*state.neighbours, {"round": fed.round, "neighbours": neighbor_distances}],
    )


def average_round(state: State, fed: Federation, average: SiteStep, after_assign: bool) -> State:
    """Train each site on its own task, and average the shared weights as FedAvg does."""
    send: dict[str, Message] = {"last_round": fed.setup.rounds}
    if after_assign:
        out = fed.call(average, fed.sample(), send=send, each=partial(site_arguments, state))
    else:
        out = fed.call(average, fed.sample(), send=send | {"weights": state.weights})
    start = state.weights
    if state.models:  # as Assign left them
        start = mean_model({site: site_model(state, site) for site in out.sites}, out.weights)
    state = state.replace(weights=start + out["delta"], models={})
    return mark_briefed(state, out.weights) if after_assign else state
