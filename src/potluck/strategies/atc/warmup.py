"""Keep an untrained decoder from damaging the shared encoder, in a site's first rounds.

A BERT model is given a decoder to write text, and the layers by which that decoder reads the
encoder start with random weights. Training first lowers the loss by making the encoder put out
nearly the same vector for every token, so the encoder loses what it had learned. A site's first
updates are therefore discarded, while its decoder, which is private, goes on learning.
"""

from collections.abc import Mapping
from typing import Any

from potluck.core.setup import Setup
from potluck.core.strategy import State, extended
from potluck.core.weights import Weights

DEFAULT_WARMUP_ROUNDS = 2


def groups_with_new_decoders(setup: Setup) -> list[str]:
    """Return the groups whose task writes text with a decoder that the model did not come with."""
    tasks = getattr(setup.task, "tasks", {})
    groups = [group for group, task in tasks.items() if task.kind == "seq2seq"]
    if not groups:
        return []
    model: Any = setup.build()
    return [] if model.pretrained.config.is_encoder_decoder else groups


def start_warmup(state: State, setup: Setup, rounds: int) -> State:
    """Return the state with a warm-up of this many rounds for each group that needs one."""
    if rounds and (groups := groups_with_new_decoders(setup)):
        return extended(state, warmup=dict.fromkeys(groups, rounds), discarded={})
    return state


def discard_warmup_updates(
    state: State, setup: Setup, updates: Mapping[str, Weights]
) -> tuple[State, Mapping[str, Weights]]:
    """Return the next state, and the updates with zeros for the sites that are still warming up.

    Only the rounds in which a site sends an update count towards its warm-up.
    """
    if not hasattr(state, "warmup"):
        return state, updates
    kept, discarded = dict(updates), dict(state.discarded)
    for site, update in updates.items():
        if (count := discarded.get(site, 0)) < state.warmup.get(setup.groups[site], 0):
            kept[site], discarded[site] = update.zeros(), count + 1
    return state.replace(discarded=discarded), kept
