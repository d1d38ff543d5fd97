"""ATC with the paper's synthetic set, which is mixed from the sites' own text and leaks it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, cast

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from potluck.core.errors import InputError, RunError
from potluck.core.reducers import Gather
from potluck.core.settings import Positive
from potluck.core.setup import Setup
from potluck.core.steps import Federation, Reply, step
from potluck.core.strategy import Site, State, StrategyTraits
from potluck.core.weights import Weights
from potluck.strategies.atc.corruption import TextCorruptor
from potluck.strategies.atc.replies import has_shape, valid_replies
from potluck.strategies.atc.settings import ContrastSettings
from potluck.strategies.atc.strategy import ATC
from potluck.strategies.atc.synthetic import (
    SyntheticSet,
    build_model,
    inference_context,
    synthetic_from_tokens,
)


class ATCMixing(ATC):
    """ATC whose synthetic set is mixed from the sites' own text, as in the paper.

    That gives the text away, so each owner has to approve each such run.
    """

    name: str = "atc-mixing"
    primary: Annotated[Positive, Field(le=1)] = 0.5
    """The share of each synthetic record that comes from one site. The others divide the rest."""

    def strategy_traits(self) -> StrategyTraits:
        """Declare that the strategy gives the sites' text away."""
        return replace(
            super().strategy_traits(),
            record_privacy_obstacle=(
                "the noise does not cover atc-mixing, which sends text that is made from rows. "
                'Use "fedavg".'
            ),
            row_exposure=(
                "The encoder's state for each token of some of your training texts goes to the "
                "coordinator, and mixed with those of other sites to every site. Expect that all "
                "of them, and whoever may download the run's checkpoints, can read those texts."
            ),
        )

    def _asks_for_loss(self, settings: ContrastSettings) -> bool:
        return True  # by its name, since only the loss uses the mixed records

    def _add_layers(self, model: Any) -> None:
        super()._add_layers(model)
        if "masked-lm" not in self._pretext_tasks:
            model.mlm = model.masked_lm_head()

    def _make_synthetic_set(
        self, settings: ContrastSettings, state: State, fed: Federation
    ) -> SyntheticSet:
        """Mix the sites' encoder states, and decode the mix into tokens with the masked-LM head."""
        cohort, model = fed.sample(), build_model(fed.setup, state.weights | state.spare)
        records = min(settings.records, *(fed.sizes[site] for site in cohort))
        out = fed.call(
            self.reveal,
            cohort,
            send={"records": records},
            each=lambda site: {"weights": self.model_for(state, site)},
        )
        shape = records, min(settings.max_length, model.token_limit), model.width
        states = valid_replies(out, hidden=has_shape(*shape))["hidden"]
        if len(states) < 2:
            raise RunError("Only one site sent its states, and a mix of one is that site's text.")
        primaries = fed.rng("primaries").integers(len(states), size=records).tolist()
        hidden = mix_hidden_states(
            [states[site].float() for site in sorted(states)], primaries, self.primary
        )
        with inference_context(model):
            tokens = torch.stack([model.mlm(record).argmax(-1) for record in hidden])
        return SyntheticSet(hidden=hidden, tokens=tokens, mask=hidden.any(-1).long())

    @step(hidden=Gather())
    def reveal(self, site: Site, weights: Weights, records: int) -> Reply:
        """Once, the encoder's state for each token of the site's first training texts, up to
        `strategy.contrast.records` of them. Those texts can be read back from it.
        """
        settings, model = cast(ContrastSettings, self.contrast), cast(Any, site.load(weights))
        site.discard_state()
        length = min(settings.max_length, model.token_limit)
        examples = cast(Any, site).data.examples["train"]
        first = examples.batch(torch.arange(min(records, settings.records))).inputs["ids"]
        crop = TextCorruptor.of(model.tokenizer).crop
        hidden = synthetic_from_tokens(model, [crop(ids, length) for ids in first])["hidden"]
        return Reply(hidden=functional.pad(hidden, (0, 0, 0, length - hidden.shape[1])))

    def _check_synthetic_source(self) -> None:
        if not self._loss_settings or self._loss_settings.public is not None:
            raise InputError(
                f"{self.name} makes the contrastive loss's records of the sites' own text. "
                'With strategy.contrast.public, or without that loss, set strategy.name = "atc".'
            )

    def check(self, setup: Setup) -> None:
        """Check as ATC does, and refuse rounds of one site, whose mix would be its own text."""
        super().check(setup)
        if setup.cohort_size < 2:
            raise InputError(f"{self.name} needs two sites in a round, to mix their text.")


def mix_hidden_states(
    states: Sequence[Tensor], primaries: Sequence[int], primary_share: float
) -> Tensor:
    """Return the weighted mean of the sites' states, each of which is [records, length, width].

    `primaries` has the index of each record's primary site, whose state gets the weight
    `primary_share`. The other sites divide the rest equally.
    """
    shares = torch.full((len(states), len(primaries)), (1 - primary_share) / (len(states) - 1))
    shares[list(primaries), torch.arange(len(primaries))] = primary_share
    return (torch.stack(list(states)) * shares[..., None, None]).sum(0)
