"""The round of boosted trees, and the steps that it asks of sites."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from potluck.core.disclosure_rules import DisclosureRules
from potluck.core.errors import RunError
from potluck.core.messages import Message
from potluck.core.reducers import Sum
from potluck.core.run_warnings import warn
from potluck.core.setup import Setup
from potluck.core.steps import Federation, Outcome, Reply, step
from potluck.core.strategy import Site, State, Strategy
from potluck.core.weights import Weights
from potluck.data.rows import Indices
from potluck.models.settings import TREES, TreeSettings
from potluck.tasks.tabular.cells import Floats
from potluck.tasks.tabular.identifiers import HOW_TO_ALLOW
from potluck.tasks.targets import agreed_target
from potluck.tasks.trees.bins import Bins, choose_bins
from potluck.tasks.trees.forest import Forest
from potluck.tasks.trees.histograms import TreeExamples
from potluck.tasks.trees.inputs import TreeInputs
from potluck.tasks.trees.losses import TreeLoss
from potluck.tasks.trees.splits import TreeGrower

MAX_REPLY_BYTES = 32 * 2**20
"""The most bytes of histograms in one reply. A level that has more takes several calls."""
_CELL_BYTES = 3 * 8


class _SiteLeft(Exception):
    """A site that answered earlier in the round has not answered now."""


class _SameSites:
    """Makes a round's calls, and makes sure that the same sites answer them all."""

    def __init__(self, fed: Federation) -> None:
        self.sites = fed.sample()
        self._fed = fed
        self._has_begun = False

    def call(self, step: Callable[..., Reply], **send: Message) -> Outcome:
        """Call the sites. If one has dropped out, raise `_SiteLeft` and never call it again."""
        out = self._fed.call(step, self.sites, send=send)
        asked, self.sites = self.sites, out.sites
        if self._has_begun and len(self.sites) < len(asked):
            self._has_begun = False
            raise _SiteLeft
        self._has_begun = True
        return out


class TreeBoosting(Strategy):
    """Gradient boosting: each round adds a tree for each output, to correct the trees so far."""

    name: str = TREES
    trees: TreeSettings = Field(exclude=True)

    def check(self, setup: Setup) -> None:
        """Warn of leaves that are smaller than real sites allow by default."""
        if self.trees.min_rows < DisclosureRules.min_leaf:
            warn(
                f"model.min_rows is {self.trees.min_rows}. A real site refuses leaves with under "
                f"{DisclosureRules.min_leaf} people, unless its owner has lowered that limit."
            )

    def start(self, weights: Weights) -> State:
        """Return a state with no trees. The first round finds the bins."""
        return State(weights, bins={}, columns=[])

    def round(self, state: State, fed: Federation) -> State:
        """Add a round of trees.

        Under a quorum, a site may drop out half-way. The round then begins again without it,
        because sums from different sets of sites do not fit together.
        """
        cohort = _SameSites(fed)
        while True:
            try:
                state = self._add_trees(state, fed, cohort)
            except _SiteLeft:
                continue
            for site in sorted(fed.sizes.keys() - cohort.sites):
                fed.warn(f"Site {site!r} missed rounds, whose trees were grown without its rows.")
            return state

    def findings(self, state: State) -> dict[str, Any]:
        """Return each column's importance: its share of the fall in the training loss."""
        if not state.weights:
            return {}
        gains = Forest.from_weights(state.weights).gain_by_column(len(state.columns))
        shares = zip(state.columns, (gains / (gains.sum() or 1)).tolist(), strict=True)
        return {"importance": dict(sorted(shares, key=lambda item: -item[1]))}

    def _add_trees(self, state: State, fed: Federation, cohort: _SameSites) -> State:
        columns = TreeInputs(fed.setup.agreed["inputs"]).columns
        categories = [len(known) for known in columns.values()]
        loss = TreeLoss.of(agreed_target(fed.setup.agreed["target"]))
        if not state.weights:
            first = self._first_forest(loss, cohort)
            bins = self._find_bins(
                categories, sum(map(fed.sizes.__getitem__, cohort.sites)), cohort
            )
            state = State(first.weights(), bins=bins.message(), columns=list(columns))
        bins = Bins.from_message(state.bins)
        sum_histograms = partial(self._sum_histograms, fed, cohort, state, int(bins.starts[-1]))
        trees = TreeGrower(self.trees, bins, categories).grow(loss.outputs, sum_histograms)
        if fed.round == 1 and not trees.gain.any():
            fed.warn(
                "The first trees have no split, so the model may predict the same for every row. "
                f"A split needs model.min_rows = {self.trees.min_rows} people on each side, and "
                "rows that differ in their label."
            )
        return state.replace(
            weights=Forest.from_weights(state.weights).followed_by(trees).weights()
        )

    def _first_forest(self, loss: TreeLoss, cohort: _SameSites) -> Forest:
        """Return trees of one leaf each, which predict the labels' mean for every row."""
        out = cohort.call(self.sum_targets)
        outputs = loss.best_constant(out["sums"].numpy(), out["rows"])
        return Forest.of_leaves(outputs, np.full(loss.outputs, out["rows"]))

    def _find_bins(self, categories: list[int], rows: int, cohort: _SameSites) -> Bins:
        def count(limits: Bins) -> Indices:
            below: Tensor = cohort.call(self.count_below, limits=limits.message())["counts"]
            return below.long().numpy()

        return choose_bins(categories, self.trees.bins, rows, count)

    def _sum_histograms(
        self,
        fed: Federation,
        cohort: _SameSites,
        state: State,
        cells: int,
        growing: Forest,
        nodes: Indices,
    ) -> Floats:
        send = {"weights": state.weights, "bins": state.bins, "growing": growing.weights()}
        parts = []
        for some in torch.from_numpy(nodes).split(max(1, MAX_REPLY_BYTES // (cells * _CELL_BYTES))):
            out = cohort.call(self.histograms, **send, nodes=some)
            parts.append(out["histograms"].numpy())
            if out["rows"]:
                fed.log("loss", out["loss"] / out["rows"])
        return np.concatenate(parts)

    @step(sums=Sum(), rows=Sum())
    def sum_targets(self, site: Site) -> Reply:
        """For trees: how many of the site's training rows have each class, or the sum of their
        label if it is a number.
        """
        examples = self._training_rows(site)
        for column in examples.id_columns:
            site.warn(f"Column {column!r} may be ids, so trees take it as missing. {HOW_TO_ALLOW}.")
        sums, rows = examples.sum_targets()
        return Reply(sums=torch.from_numpy(sums), rows=rows)

    @step(counts=Sum())
    def count_below(self, site: Site, limits: Mapping[str, Tensor]) -> Reply:
        """For each number column: how many training rows are below each of many limits, which
        shows how the column's values are spread.
        """
        counts = self._training_rows(site).count_below(Bins.from_message(limits))
        return Reply(counts=torch.from_numpy(counts))

    @step(histograms=Sum(), loss=Sum(), rows=Sum())
    def histograms(
        self,
        site: Site,
        weights: Weights,
        bins: Mapping[str, Tensor],
        growing: Weights,
        nodes: Tensor,
    ) -> Reply:
        """For each branch of each tree, and each category or range of values of each column: the
        number of training rows, and sums of the model's errors on them. A range can hold a single
        row, so whoever sees one site's sums can rebuild many of its rows, labels included. Only
        secure aggregation hides which site they are from. The smallest leaf does not prevent it.
        """
        examples, trees = self._training_rows(site), Forest.from_weights(growing)
        outputs = examples.outputs(Forest.from_weights(weights))
        sums = examples.histograms(outputs, Bins.from_message(bins), trees, nodes.numpy())
        loss, rows = 0.0, 0
        if len(trees.left) == trees.roots.size:  # the loss is the same at the later levels
            loss, rows = examples.sum_loss(outputs), len(examples)
        return Reply(histograms=torch.from_numpy(sums), loss=loss, rows=rows)

    def _training_rows(self, site: Site) -> TreeExamples:
        """Return the site's training rows, if its owner's disclosure rules allow these trees."""
        examples: TreeExamples = site.examples["train"]
        rules, min_rows = site.disclosure_rules, self.trees.min_rows
        if rules.are_enforced and min_rows < rules.min_leaf:
            raise RunError(
                f"Its owner allows no leaf with under {rules.min_leaf} people, and model.min_rows "
                f"is {min_rows}. Raise it."
            )
        if examples.people < rules.min_subset:
            problem = f"It has under {rules.min_subset} people to train on"
            if rules.are_enforced:
                raise RunError(f"{problem}, which its owner does not allow for trees.")
            if site.round == 1:
                site.warn(f"{problem}. A real site would refuse to grow trees on so few.")
        return examples
