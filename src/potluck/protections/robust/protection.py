"""Check a round's updates one by one, refuse those that cannot be honest, and combine the rest."""

import hashlib
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import replace
from statistics import median
from typing import Any

from torch import Tensor

from potluck.core import messages
from potluck.core.errors import InputError, RunError
from potluck.core.flattening import l2_norm
from potluck.core.messages import Message
from potluck.core.reducers import Gather
from potluck.core.run_warnings import warn
from potluck.core.steps import Outcome, Reducer, StepSpec
from potluck.core.weights import Weights
from potluck.protections.base import CallRequest, ProtectedRound, Protection
from potluck.protections.robust import rules
from potluck.protections.robust.update_matrix import UpdateMatrix
from potluck.protections.settings import AggregationSettings

IMPLAUSIBLE_NORM_RATIO = 100
"""An update is refused if its norm exceeds both this many median norms and the model's norm."""
REMEMBERED_UPDATES = 4096

_FAR = "it is far from the others"


class RobustAggregation(Protection):
    """Refuses updates that cannot be honest, and combines the others by the recipe's rule."""

    name = "screening"

    def __init__(self, settings: AggregationSettings) -> None:
        self._aggregation = settings
        self._unguarded: set[str] = set()

    def wraps(self, step: StepSpec) -> bool:
        has_rule = self._aggregation.rule != "mean"
        return step.update is not None or (has_rule and bool(self._undeclared_fields(step)))

    def call(
        self, fed: ProtectedRound, request: CallRequest, inner: Callable[[CallRequest], Outcome]
    ) -> Outcome:
        if (field := request.step.update) is None:
            self._check_undeclared_fields(request.step, out := inner(request))
            return out
        settings = self._settings_of_run(fed)
        deferred: dict[str, Reducer] = {
            name: _DeferredReducer(r) for name, r in request.reducers.items()
        }
        with closing(_MatrixReducer(request.reducers[field])) as matrix_reducer:
            out = inner(replace(request, reducers=deferred | {field: matrix_reducer}))
            self._check_undeclared_fields(request.step, out)
            updates: UpdateMatrix = out[field]
            refused = self._refusals(fed, request, out, matrix_reducer.digests)
            sound = [site for site in out.sites if site not in refused]
            voters = [site for site in sound if out.weights[site]] or sound
            norms = {site: updates.norms[site] for site in voters}
            refused |= self.choose_exclusions(fed, request, updates, norms, refused)
            from_median = rules.MedianDistances.of(
                updates, [site for site in voters if site not in refused]
            )
            for site, distance in from_median.distances.items():
                fed.log("distance", distance, site)
            if self._aggregation.exclude_outliers and from_median.far:
                refused |= dict.fromkeys(from_median.far, _FAR)
                from_median = rules.MedianDistances.of(
                    updates, [site for site in voters if site not in refused]
                )
            else:
                for site in from_median.far:
                    self.flag(fed, site, _FAR)
            for site, reason in refused.items():
                fed.refuse(site, reason)
                self._record_outlier(fed, site, reason)
            weights = {site: w for site, w in out.weights.items() if site not in refused}
            fields = {
                name: _reduce(reducer, out[name].__getitem__, weights)
                for name, reducer in request.reducers.items()
                if name != field
            }
            if self._aggregation.rule == "mean":
                mean = request.reducers[field]
                delta = _reduce(mean, lambda site: updates.as_weights(updates.row(site)), weights)
            else:
                delta = updates.as_weights(rules.apply_rule(settings, updates, from_median))
        return replace(out, fields={field: delta, **fields}, weights=weights)

    def _settings_of_run(self, fed: ProtectedRound) -> AggregationSettings:
        """Return the settings, with the default for `mix` that the run began with.

        A run that has screened updates without recording that default began before rules mixed.
        """
        state, settings = fed.state_of(self), self._aggregation
        if settings.mix is not None or settings.rule == "mean":
            return settings
        mix = state.setdefault("mix", "seen" not in state)
        return settings.model_copy(update={"mix": mix})

    def _undeclared_fields(self, step: StepSpec) -> list[str]:
        """Return the fields that may steer training although the rule does not combine them."""
        is_guarded = step.kind == "train" and self._aggregation.rule != "mean"
        return step.fields_with(None, "public") if is_guarded else []

    def _check_undeclared_fields(self, step: StepSpec, out: Outcome) -> None:
        """Check the reply's fields that could steer training but bypass the robust rule.

        Raise if such a field holds tensors. Warn once if it holds only numbers.
        """
        for field in self._undeclared_fields(step):
            problem = (
                f'aggregation.rule = "{self._aggregation.rule}" guards only the update, so one bad '
                f"site could set this strategy's {field!r} at will. If training does not depend "
                'on that field, give its reducer role="statistic".'
            )
            if any(isinstance(leaf, Tensor) for leaf in messages.leaves(out[field])):
                raise InputError(f'{problem} Otherwise set rule = "mean".')
            if field not in self._unguarded:
                self._unguarded.add(field)
                warn(problem)

    def choose_exclusions(
        self,
        fed: ProtectedRound,
        request: CallRequest,
        updates: UpdateMatrix,
        norms: Mapping[str, float],
        refused: Collection[str],
    ) -> dict[str, str]:
        """Return further sites to leave out of the round, each with the reason.

        `refused` lists the sites that are already left out, and `norms` has the L2 norms of the
        updates that passed the checks.
        """
        return {}

    def flag(self, fed: ProtectedRound, site: str, reason: str) -> None:
        """Record that a site's update stands out, and warn the first time for each reason."""
        if self._record_outlier(fed, site, reason):
            fed.warn(
                f"The update of site {site!r} stands out in round {fed.round}: {reason}.", site
            )

    def findings(self, state: Mapping[str, Message]) -> dict[str, Any]:
        return {"outliers": state.get("outliers", {})}

    def _refusals(
        self, fed: ProtectedRound, request: CallRequest, out: Outcome, digests: Mapping[str, str]
    ) -> dict[str, str]:
        """Return the sites whose updates are not finite, implausibly large or stale, and why."""
        (field,) = request.step.fields_with("update")
        others = [values for name, values in out.fields.items() if name != field]
        finite = {
            site: size
            for site, size in out[field].norms.items()
            if all(messages.is_finite(values[site]) for values in others)
        }
        refused = {site: "it is not finite" for site in out.sites if site not in finite}
        model = request.send.get("weights")
        size = l2_norm(*model.parameters.values()) if isinstance(model, Weights) else 0
        moving = [own for own in finite.values() if own]
        max_norm = (
            max(IMPLAUSIBLE_NORM_RATIO * median(moving), size) if len(moving) > 2 else math.inf
        )
        # An update is stale only if it was sent before for another model, since the same model may
        # honestly give the same update. So each digest is stored with the model's norm.
        seen = fed.state_of(self).setdefault("seen", {})
        for site, own in finite.items():
            if own > max_norm:
                refused[site] = "it is implausibly large"
            elif own and seen.setdefault(digests[site], size) != size:
                refused[site] = "it is stale: the same was sent for an earlier model"
        for digest in list(seen)[:-REMEMBERED_UPDATES]:
            del seen[digest]
        if len(refused) == len(out.sites):
            site, reason = next(iter(refused.items()))
            raise RunError(
                f"Round {fed.round} has no update to use. That of {site!r} was refused, since "
                f"{reason}. If the sites are sound, lower local.lr or set local.clip."
            )
        return refused

    def _record_outlier(self, fed: ProtectedRound, site: str, reason: str) -> bool:
        """Record an outlier for the findings, and say whether this reason is new for the site."""
        reasons = fed.state_of(self).setdefault("outliers", {}).setdefault(site, {})
        reasons.setdefault(reason, []).append(fed.round)
        return len(reasons[reason]) == 1


class _DeferredReducer(Gather):
    """Gathers the sites' values, so that the real reducer can later get only the accepted ones."""

    def __init__(self, later: Reducer) -> None:
        self._later = later

    def validate(self, value: Message) -> tuple[Reducer, Message]:
        return self._later.validate(value)


class _MatrixReducer(_DeferredReducer):
    """Collects the finite updates as the rows of an `UpdateMatrix`."""

    def __init__(self, later: Reducer) -> None:
        super().__init__(later)
        self.digests: dict[str, str] = {}
        self._stack: UpdateMatrix | None = None

    def add(self, total: Message, value: Message, site: str, weight: float) -> Message:
        if not isinstance(value, Weights):
            raise RunError(f"The update of site {site!r} should be Weights.")
        if total is None:
            self.close()  # a coordinator may abandon a total, and add the replies again
            self.digests = {}
            total = self._stack = UpdateMatrix(value)
        if messages.is_finite(value):
            self.digests[site] = _digest(value.parameters)
            total.put(site, value)
        return total

    def close(self) -> None:
        if self._stack:
            self._stack.close()


def _reduce(
    reducer: Reducer, value: Callable[[str], Message], weights: Mapping[str, float]
) -> Message:
    total = None
    for site, weight in weights.items():
        total = reducer.add(total, value(site), site, weight)
    return reducer.finish(total, sum(weights.values()))


def _digest(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(messages.tensor_bytes(weights[name]))
    return digest.hexdigest()[:24]
