"""The settings of ATC's two stages, and the checks that they fit a run's sites."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from potluck.core.errors import InputError, suggest
from potluck.core.settings import Count, OneOrMore, Positive, Settings, Whole
from potluck.core.setup import Setup

PretextTask = Literal["masked-lm", "denoising"]
TokenCount = Annotated[Count, Field(ge=8)]

MAX_DEFAULT_CLUSTERS = 5
"""The most clusters by default. The paper uses this many for 18 sites."""


class AssignSettings(Settings):
    """The settings of ATC's first stage, in which the sites pretrain on their own text."""

    rounds: Count = 2
    """How many of the run's rounds belong to this stage."""
    tasks: OneOrMore[PretextTask] = Field(default=["masked-lm", "denoising"], min_length=1)
    """The pretext tasks. The first round uses the first, and each later round draws one."""
    clusters: Count | None = None
    """How many clusters the sites are put in. The default is half of a round's sites, up to 5."""
    max_length: TokenCount = 128
    """The most tokens of a text. A longer text is cut to a random window of this many."""
    steps: Count | None = None
    """The number of local steps in this stage. The default is `local.steps`."""
    lr: Positive | None = None
    """The learning rate in this stage. The default is `local.lr`."""
    batch_size: Count | None = None
    """The batch size in this stage. The default is `local.batch_size`."""
    accumulate: Count | None = None
    """The number of accumulated batches in this stage. The default is `local.accumulate`."""

    def _local_overrides(self) -> dict[str, Any]:
        """Return the keys of `[local]` that this stage replaces."""
        keys = {"steps", "lr", "batch_size", "accumulate"}
        return self.model_dump(include=keys, exclude_none=True)

    def _cluster_count(self, sites: int) -> int:
        return self.clusters or min(MAX_DEFAULT_CLUSTERS, math.ceil(sites / 2))

    def _check(self, setup: Setup) -> None:
        """Refuse settings that do not fit the run's rounds or sites."""
        if self.rounds >= setup.rounds:
            raise InputError(
                f"strategy.assign.rounds is {self.rounds} of the run's {setup.rounds}, which "
                "leaves none for the sites' own tasks. Raise rounds, or lower it."
            )
        if (self.clusters or 0) > setup.cohort_size:
            raise InputError(
                f"strategy.assign.clusters is {self.clusters}, but a round has only "
                f"{setup.cohort_size} sites to put into groups. Lower it."
            )


class ContrastSettings(Settings):
    """The settings of ATC's second stage, in which each site trains its own task."""

    neighbours: Count | dict[str, Count] | None = None
    """How many of the nearest sites' updates are averaged into a site's model, its own included.

    This is the paper's k: one number, or a table of numbers by site or group. By default a site's
    neighbours are the sites that have been about as similar to it as its nearest one, over all
    rounds so far. With `strategy.outsiders = 0`, they are the nearest half of a round's sites.
    """
    decoder_warmup: Whole | None = None
    """For how many of its first rounds a site with an untrained decoder leaves the encoder alone.

    Such a site has a `seq2seq` task and a model without a decoder, such as BERT. Its updates from
    those rounds are discarded. The default is 2, or 0 after Assign, which pretrains the decoders.
    """
    loss: bool = True
    """Whether to add the contrastive loss, which takes a second exchange in each round.

    Under "atc" the default is false, unless `public` or another key of the loss is given.
    """
    temperature: Positive = 1.0
    """The temperature of the contrastive loss, which divides its cosines."""
    max_peers: Count = 20
    """The most near sites, and the most far ones, that a site's loss compares with."""
    public: str | list[str] | None = None
    """Text that every site may see, as a file or a list of texts.

    The contrastive loss compares the sites on records made from it: the synthetic set.
    """
    column: str = "text"
    """The column of the `public` file that holds the text."""
    records: Count = 256
    """The most records in the synthetic set. They are spread evenly through the public text."""
    max_length: TokenCount = 32
    """The most tokens in a record of the synthetic set."""
    batch_size: Count = 8
    """How many records of the synthetic set are drawn for each training batch."""

    def _stated_neighbors(self, site: str, setup: Setup) -> int | None:
        if not isinstance(self.neighbours, dict):
            return self.neighbours
        return self.neighbours.get(site) or self.neighbours.get(setup.groups.get(site, site))

    def _check(self, setup: Setup) -> None:
        """Refuse neighbour counts that do not fit the run's sites."""
        key, cohort = "strategy.contrast.neighbours", setup.cohort_size
        known = {*setup.sizes, *setup.groups.values()}
        if isinstance(self.neighbours, dict) and (unknown := self.neighbours.keys() - known):
            name = min(unknown)
            raise InputError(f"{key}: no site or group {name!r} trains. {suggest(name, known)}")
        stated = [self._stated_neighbors(site, setup) for site in setup.sizes]
        largest = max(filter(None, stated), default=0)
        if self.loss and largest >= cohort:
            raise InputError(
                f"{key} is {largest}, and a round has {cohort} sites, so none is left as a "
                "negative. Lower it, or set strategy.contrast.loss = false."
            )
        if largest > cohort:
            raise InputError(f"{key} is {largest}, but a round has only {cohort} sites. Lower it.")
        if self.loss and set(stated) == {1}:
            raise InputError(
                f"{key} counts the site itself, so 1 leaves no positive. "
                "Raise it, or set strategy.contrast.loss = false."
            )
