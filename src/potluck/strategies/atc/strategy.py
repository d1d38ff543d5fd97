"""Assign-Then-Contrast (Dong et al. 2022, arXiv:2212.05789).

It deviates from the paper in these ways:

- The synthetic set comes from public text, with its own tokens, and each training batch draws its
  records at random.
- Padding is left out of a summary.
- Only the sites of a round are clustered, ranked and moved, and a new site starts from the mean
  model.
- By default a site's neighbours are the sites that have been alike over all rounds, however many
  they are, and the other sites count a little. Assign and the contrastive loss are optional.
- Without Assign, the first updates of a site whose decoder is untrained are discarded.
- In a plain average, a row counts once however often a round has seen it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, cast

from pydantic import Field, field_validator, model_validator
from torch import Tensor

from potluck.core.errors import InputError
from potluck.core.messages import Message
from potluck.core.reducers import Gather, Mean
from potluck.core.settings import NonNegative
from potluck.core.setup import Setup
from potluck.core.steps import Federation, Reply, step
from potluck.core.strategy import Fit, Site, State, Strategy, StrategyTraits, extended
from potluck.core.weights import Weights
from potluck.strategies.atc.contrast import ContrastiveTerm, contrast_head, summarize_all
from potluck.strategies.atc.neighbors import warn_if_half_is_one_site
from potluck.strategies.atc.pretext import PretextLoss
from potluck.strategies.atc.rounds import (
    assign_round,
    average_round,
    gather_summaries,
    gather_updates,
    mix_with_neighbors,
)
from potluck.strategies.atc.settings import AssignSettings, ContrastSettings, PretextTask
from potluck.strategies.atc.state import (
    mean_decoder,
    site_model,
    store_briefing,
    warn_of_untrained_tasks,
)
from potluck.strategies.atc.synthetic import (
    SyntheticSet,
    build_model,
    public_passages,
    synthetic_from_text,
)
from potluck.strategies.atc.warmup import (
    DEFAULT_WARMUP_ROUNDS,
    groups_with_new_decoders,
    start_warmup,
)

DEFAULT_OUTSIDERS = 0.2


class ATC(Strategy):
    """Assign-Then-Contrast keeps a model for each site, and mixes the updates of similar sites."""

    name: str = "atc"
    assign: AssignSettings | Literal[False] = False
    """The first stage, in which all sites pretrain on their own text. A table or true turns it on.

    Its rounds are taken from the run's. It is on by default only if `contrast` is false.
    """
    contrast: ContrastSettings | Literal[False] = Field(default_factory=ContrastSettings)
    """The second stage, in which each site trains its own task with its nearest sites.

    With false, the sites still train their tasks, but all of them average what they share.
    """
    outsiders: Annotated[NonNegative, Field(le=1)] = 0.0
    """How much the update of a site outside a cluster or neighbourhood counts, from 0 to 1.

    The default is 0.2 if the second stage finds the number of neighbours itself, and otherwise 0.
    """

    @field_validator("assign", "contrast", mode="before")
    @classmethod
    def _true_means_defaults(cls, given: Any) -> Any:
        return {} if given is True else given

    @model_validator(mode="after")
    def _fill_defaults(self) -> Self:
        """Fill in the defaults that depend on other keys.

        They are not marked as given, so a resumed run can keep the defaults that it began with.
        """
        if self.contrast:
            if self.contrast.neighbours is None and "outsiders" not in self.model_fields_set:
                vars(self)["outsiders"] = DEFAULT_OUTSIDERS
            if not self._asks_for_loss(self.contrast):
                vars(self)["contrast"] = self.contrast.model_copy(update={"loss": False})
        elif "assign" not in self.model_fields_set:
            vars(self)["assign"] = AssignSettings()
        return self

    def _asks_for_loss(self, settings: ContrastSettings) -> bool:
        """Return whether the recipe gives any key of the contrastive loss."""
        return bool(settings.model_fields_set - {"neighbours", "decoder_warmup"})

    @property
    def _pretext_tasks(self) -> list[PretextTask]:
        return self.assign.tasks if self.assign else []

    @property
    def _loss_settings(self) -> ContrastSettings | None:
        """The second stage's settings if it uses the contrastive loss, and otherwise None."""
        return self.contrast if self.contrast and self.contrast.loss else None

    def strategy_traits(self) -> StrategyTraits:
        """Declare the steps, files and layers that the chosen stages use."""
        is_used = {
            "pretrain": self.assign,
            "prepare": self._loss_settings,
            "train": self.contrast,
            "average": not self.contrast,
        }
        public = self._loss_settings and self._loss_settings.public
        compares_updates = (
            f"{self.name} compares the sites' own updates, which aggregation.secure hides. "
            'Use its vanilla form: name = "atc", with assign = false and contrast = false.'
        )
        return replace(
            super().strategy_traits(),
            unused_steps=[step for step, used in is_used.items() if not used],
            record_privacy_obstacle=(
                "the noise does not cover atc, which sends summaries of rows, and has losses that "
                'compare rows. Use "fedavg".'
            ),
            secure_sum_obstacle=compares_updates if self.assign or self.contrast else "",
            coordinator_files=[public] if isinstance(public, str) else [],
            extend_group_model=self._add_layers,
            unseen_private_weights=mean_decoder,
        )

    def _add_layers(self, model: Any) -> None:
        """Add the heads and the decoder that the chosen stages train to a site's model."""
        if self._loss_settings:
            model.contrast = contrast_head(model.width)  # first, so it starts alike in all groups
        if self._loss_settings or "denoising" in self._pretext_tasks:
            model.add_decoder()
        if "masked-lm" in self._pretext_tasks:
            model.mlm = model.masked_lm_head()

    def start(self, weights: Weights) -> State:
        """Return the first state, in which no site has a model of its own.

        - `models` has each site's model, and `weights` stays their mean.
        - `spare` is the mean of the parts that only Assign shares. A site's model holds those parts
          until the site has trained its own task.
        - `briefed` names the sites that have been sent their decoder and the `synthetic` set.
        - `rankings` has each site's peers from near to far, and its neighbours.
        - `clusters` and `neighbours` record each round's, for `findings`.

        Round 1 adds the following entries if the run uses them. A state from the first release has
        none of them, and so its run goes on with the nearest half of the sites and no warm-up.

        - `cosines` is the `CosineHistory` by which neighbours are chosen.
        - `warmup` has the number of rounds of warm-up for each group with an untrained decoder.
        - `discarded` counts the updates of each site that the warm-up has discarded.
        """
        return State(
            weights,
            spare=Weights({}),
            models={},
            synthetic=None,
            briefed=[],
            rankings={},
            clusters=[],
            neighbours=[],
        )

    def model_for(self, state: State, site: str) -> Weights:
        """Return the model that the coordinator keeps for a site, or the mean for a new one."""
        return site_model(state, site)

    def to_publish(self, state: State) -> State:
        """Leave out the synthetic set, so that a later run makes and sends one of its own."""
        return state.replace(synthetic=None, briefed=[])

    def round(self, state: State, fed: Federation) -> State:
        """Run a round of the stage that the run is in."""
        if fed.round == 1 and self.contrast:
            state = start_warmup(state, fed.setup, self._warmup_rounds(self.contrast))
            if self.outsiders:
                state = extended(state, cosines={})
        if self.assign and fed.round <= self.assign.rounds:
            return assign_round(state, fed, self.pretrain, self.assign, self.outsiders)
        if self.contrast:
            state = self._contrast_round(self.contrast, state, fed)
        else:
            state = average_round(state, fed, self.average, after_assign=bool(self.assign))
        if fed.round == fed.setup.rounds:
            warn_of_untrained_tasks(state, fed.round)
        return state

    def _warmup_rounds(self, settings: ContrastSettings) -> int:
        if settings.decoder_warmup is not None:
            return settings.decoder_warmup
        return 0 if self.assign else DEFAULT_WARMUP_ROUNDS

    def _contrast_round(self, settings: ContrastSettings, state: State, fed: Federation) -> State:
        """Train each site on its own task, and give its model the mean update of its neighbours."""
        summaries: dict[str, Tensor] = {}
        if settings.loss:
            if state.synthetic is None:
                state = state.replace(synthetic=self._make_synthetic_set(settings, state, fed))
            state, summaries = gather_summaries(state, fed, self.prepare)
        state, updates, examples = gather_updates(
            state, fed, self.train, summaries, settings.max_peers
        )
        return mix_with_neighbors(state, fed, updates, examples, settings, self.outsiders)

    def _make_synthetic_set(
        self, settings: ContrastSettings, state: State, fed: Federation
    ) -> SyntheticSet:
        text = public_passages(settings, fed.setup.root)
        return synthetic_from_text(build_model(fed.setup, state.weights), text, settings.max_length)

    def findings(self, state: State) -> dict[str, Any]:
        """Return the "clusters" and the "neighbours" of each round, where there were any."""
        found = {"clusters": state.clusters, "neighbours": state.neighbours}
        return {name: rounds for name, rounds in found.items() if rounds}

    # At a site

    @step(delta=Gather(), examples=Gather())
    def pretrain(self, site: Site, weights: Weights, task: PretextTask) -> Reply:
        """In the first rounds, the change that learning to restore the site's text made to the
        model, as one number for each weight that it trained, and the number of texts trained on.
        """
        settings = cast(AssignSettings, self.assign)
        fit = site.fit(
            weights,
            loss=PretextLoss(task, settings.max_length),
            local=settings._local_overrides(),
            keep="optimizer",
            stage=range(1, settings.rounds + 1),
        )
        return Reply(delta=fit.weights - weights, examples=fit.examples)

    @step(summaries=Gather())
    def prepare(self, site: Site, weights: Weights, briefing: Message = None) -> Reply:
        """One vector for each record of a set that all sites have, computed by the site's private
        decoder, which learns from the site's text. Other sites get these vectors too.
        """
        store_briefing(site, briefing)
        summaries = summarize_all(site.load(weights), site.state["synthetic"])
        if not briefing:
            site.discard_state()
        return Reply(summaries=summaries)

    @step(delta=Gather(), examples=Gather(), contrast=Gather())
    def train(
        self,
        site: Site,
        weights: Weights,
        last_round: int,
        briefing: Message = None,
        near: Tensor | None = None,
        far: Tensor | None = None,
    ) -> Reply:
        """The change that training on the site's task made to the shared encoder, as one number for
        each weight in every round. The coordinator can tell from it which sites are alike. Also the
        number of examples trained on, and any contrastive loss.
        """
        store_briefing(site, briefing)
        extra = None
        if self._loss_settings and near is not None and far is not None:
            extra = ContrastiveTerm(self._loss_settings, site.state["synthetic"], near, far)
        fit = self._fit_task(site, weights, last_round, extra)
        contrast = extra.mean() if extra else None
        return Reply(delta=fit.weights - weights, examples=fit.examples, contrast=contrast)

    @step(delta=Mean())
    def average(
        self, site: Site, weights: Weights, last_round: int, briefing: Message = None
    ) -> Reply:
        """The change that training on the site's task made to the shared encoder, as one number for
        each weight in every round.
        """
        store_briefing(site, briefing)
        fit = self._fit_task(site, weights, last_round)
        return Reply(delta=fit.weights - weights, weight=min(fit.examples, site.size))

    def _fit_task(
        self, site: Site, weights: Weights, last_round: int, extra: ContrastiveTerm | None = None
    ) -> Fit:
        """Train the site's own task, with an optimiser and schedule that span the second stage."""
        stage = range(self.assign.rounds + 1 if self.assign else 1, last_round + 1)
        return site.fit(weights, extra_loss=extra, keep="optimizer", stage=stage)

    # Before the run

    def adapt(self, tables: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        """Refuse a recipe whose tasks or settings do not suit the chosen stages."""
        if (self.assign or self._loss_settings) and tables["task"]["kind"] != "grouped":
            raise InputError(
                "Assign and the contrastive loss need text tasks under [groups.NAME.task]. For "
                'other recipes, use "atc" with strategy.assign = false and no contrastive loss.'
            )
        if self.outsiders and not (self.assign or self.contrast):
            raise InputError("strategy.outsiders has no use without either stage. Remove it.")
        self._check_synthetic_source()
        return {}

    def _check_synthetic_source(self) -> None:
        """Refuse settings that give the synthetic set no source."""
        if self._loss_settings and self._loss_settings.public is None:
            raise InputError(
                "The contrastive loss needs some text that every site may see. Name a file as "
                "strategy.contrast.public, or set strategy.contrast.loss = false."
            )

    def check(self, setup: Setup) -> None:
        """Refuse stages that do not fit the run's sites, and public text that cannot be read."""
        for stage in (self.assign, self.contrast):
            if stage:
                stage._check(setup)
        if self.contrast and not self.outsiders:
            warn_if_half_is_one_site(self.contrast, setup)
        if self.contrast and self.contrast.decoder_warmup and not groups_with_new_decoders(setup):
            raise InputError(
                "strategy.contrast.decoder_warmup is for a seq2seq group whose model comes without "
                "a decoder, as BERT does. This run has no such group. Remove the key."
            )
        if self._loss_settings and self._loss_settings.public is not None:
            public_passages(self._loss_settings, setup.root)
