"""Strategies for self-supervised tasks, in which a site blends its own model into the global one.

FedSSL has fixed rules. FedU is Zhuang et al. 2021 (arXiv:2108.06492), and FedEMA is Zhuang et al.
2022 (arXiv:2204.04385). "Encoder" here includes the projector. Only parameters are blended:
batch-norm statistics are always the global ones. There are three deviations from FedEMA: the
distance is a mean of norms over matrices and kernels, a site sets its scaler when it first takes
part twice in a row, and the default `tau` is lower.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import fmean
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from potluck.core.errors import InputError, suggest
from potluck.core.settings import Positive
from potluck.core.strategy import Fit, Iteration, Site
from potluck.core.validation import validate
from potluck.core.weights import Weights
from potluck.strategies.fedavg import FedAvg
from potluck.tasks.selfsupervised.task import SelfSupervised

OpenShare = Annotated[Positive, Field(lt=1)]
"""A share above 0 and below 1."""

DEFAULT_TAU = 0.25
"""The largest first share at which FedEMA's distance cannot run away while training is steady.

Measure the distance d in units of its first value. A site keeps the share tau * d of it, and
training adds up to 1 more. So d grows at most to tau * d^2 + 1, which settles only if tau <= 1/4.
"""

_ROUNDING_ERROR = 1e-6
"""Two encoders count as equal if their distance is at most this share of their norm."""

_METHODS_BY_PART = {"target": ["byol"], "predictor": ["byol", "simsiam"]}
"""For each part of a model, the self-supervised methods that keep it from round to round."""


class BlendingStrategy(FedAvg):
    """The base of FedSSL, FedU and FedEMA, in which a site keeps part of its own last model.

    It is FedAvg, except that a site that has trained before starts from a blend of the global model
    and its own. A subclass defines `kept_shares`.
    """

    @abstractmethod
    def kept_shares(self, site: Site, weights: Weights, local: Weights) -> tuple[float, float]:
        """Return how much of its own encoder, and of its own predictor, the site starts from.

        Each share is from 0 to 1, and the rest comes from the global `weights`. `local` holds the
        site's parameters after its last round.
        """

    def _required_parts(self) -> set[str]:
        """Return the parts that the task's method must have: "target", "predictor" or both."""
        return set()

    def adapt(self, tables: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        """Refuse a task that is not self-supervised, or whose method lacks a part to blend."""
        task = tables["task"]
        # A subclass of SelfSupervised has another kind, so the task is known by its settings.
        if not SelfSupervised.model_fields.keys() <= task.keys():
            raise InputError(
                f'{self.name} is for task.kind = "self-supervised". Choose another strategy.'
            )
        method = task["method"]
        for part in sorted(self._required_parts()):
            if method not in _METHODS_BY_PART[part]:
                raise InputError(
                    f"This {self.name} acts on a site's lasting {part}, and {method} has none. "
                    f"Set task.method to {' or '.join(_METHODS_BY_PART[part])}, or use fedavg."
                )
        return {}

    def fit(
        self,
        site: Site,
        weights: Weights,
        edit_gradients: Callable[[Iteration], None] | None = None,
    ) -> Fit:
        """Train at a site, starting from a blend of the global model and the site's own.

        `edit_gradients` is passed on to `Site.fit`.
        """
        start = weights
        if local := site.state.get("trained"):
            encoder_share, predictor_share = self.kept_shares(site, weights, local)
            start |= _blend(weights, _encoder_weights(local), encoder_share)
            start |= _blend(weights, local.without(_encoder_weights(local)), predictor_share)
        fit = site.fit(start, edit_gradients=edit_gradients)
        site.state["trained"] = fit.weights.parameters
        self._record_fit(site, start, fit.weights.parameters)
        return fit

    def _record_fit(self, site: Site, start: Weights, trained: Weights) -> None:
        """Save in the site's state whatever else its next `kept_shares` needs."""


class FedSSL(BlendingStrategy):
    """FedAvg for self-supervised tasks, with a fixed rule for what a site keeps of its model."""

    name: str = "fedssl"
    encoder: Literal["online", "target", "both", "none", "ema"] = "online"
    """Which of a site's two encoders (online and target) the global encoder replaces.

    With "ema", the online encoder is blended with the global one instead.
    """
    predictor: Literal["global", "local", "ema"] = "global"
    """Which predictor a site starts from: the global one, its own, or a blend ("ema")."""
    keep: OpenShare | None = None
    """The share of the site's own weights in an "ema" blend."""
    average: Literal["online", "target"] | None = None
    """Which of the sites' encoders are averaged into the global one. The default is "online"."""

    @model_validator(mode="after")
    def _check_keep(self) -> Self:
        if ("ema" in (self.encoder, self.predictor)) != (self.keep is not None):
            raise ValueError('keep and the rule "ema" need each other. Give both, or neither.')
        return self

    def _required_parts(self) -> set[str]:
        parts = set()
        if self.encoder in ("target", "both") or self.average == "target":
            parts.add("target")
        if self.predictor != "global":
            parts.add("predictor")
        return parts

    def fit(
        self,
        site: Site,
        weights: Weights,
        edit_gradients: Callable[[Iteration], None] | None = None,
    ) -> Fit:
        """Train at a site. The result holds the site's encoder that `average` names."""
        fit = super().fit(site, weights, edit_gradients)
        if self.average != "target":
            return fit
        private, online = site.private, _encoder_weights(fit.weights)
        target = Weights({name: private[f"target.{name}"] for name in online}, online.buffer_names)
        return replace(fit, weights=fit.weights | target)

    def kept_shares(self, site: Site, weights: Weights, local: Weights) -> tuple[float, float]:
        """Return the fixed shares, and replace the site's target network if `encoder` says so."""
        if self.encoder in ("target", "both"):
            _replace_target(site, weights)
        kept = {"target": 1, "none": 1, "local": 1, "ema": self.keep or 0}
        return kept.get(self.encoder, 0), kept.get(self.predictor, 0)


class FedU(BlendingStrategy):
    """FedU, for self-supervised tasks: a site whose encoder drifted far keeps its own predictor.

    Every site takes the global encoder.
    """

    name: str = "fedu"
    threshold: Positive = 0.4
    """A site keeps its own predictor if its last round moved its encoder's kernels this far."""

    def _required_parts(self) -> set[str]:
        return {"predictor"}

    def kept_shares(self, site: Site, weights: Weights, local: Weights) -> tuple[float, float]:
        """Keep none of the site's encoder, and all of its predictor if the site drifted."""
        return 0, 1 if site.state["drift"] >= self.threshold else 0

    def _record_fit(self, site: Site, start: Weights, trained: Weights) -> None:
        site.state["drift"] = _drift(start, trained)


class FedEMA(BlendingStrategy):
    """FedEMA, for self-supervised tasks: the further a site's encoder is from the global one, the
    more of its own model it keeps.
    """

    name: str = "fedema"
    tau: OpenShare | None = None
    """The share of its own model that a site keeps at its first blend. The default is 0.25.

    That blend fixes the site's `scaler`, the share kept per unit of distance, for later rounds.
    """
    scaler: Positive | None = None
    """Instead of `tau`, the share that all sites keep per unit of distance: the paper's lambda."""
    distance: Literal["global", "drift"] | None = None
    """Which distance a site's share follows. The default is "global", as in the paper.

    "global" is the distance between the site's encoder and the global one. "drift" is how far the
    site's last round moved its kernels, as in the authors' code.
    """

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        has_autoscaler = isinstance(given, dict) and "scaler" not in given
        return {"tau": DEFAULT_TAU} | given if has_autoscaler else given

    @model_validator(mode="after")
    def _check_scaler(self) -> Self:
        if (self.tau is None) == (self.scaler is None):
            raise ValueError("give one of tau and scaler.")
        return self

    def kept_shares(self, site: Site, weights: Weights, local: Weights) -> tuple[float, float]:
        """Keep a share that grows with the distance, or nothing after a missed round."""
        if site.state["round"] < site.round - 1:
            _replace_target(site, weights)
            return 0, 0
        if self.distance == "drift":
            distance = site.state["drift"]
        else:
            distance = _distance_from_global(weights, _encoder_weights(local))
        if self.tau and distance:
            site.state.setdefault("scaler", self.tau / distance)
        kept = min(distance * (self.scaler or site.state.get("scaler", 0)), 1)
        if kept == 1:
            site.warn(
                "It has kept all of its own model in a round, and taken nothing from the global "
                f"one. Lower FedEMA's {'tau' if self.tau else 'scaler'}."
            )
        return kept, kept

    def _record_fit(self, site: Site, start: Weights, trained: Weights) -> None:
        site.state["round"] = site.round
        if self.distance == "drift":
            site.state["drift"] = _drift(start, trained)


def _parse_rule(given: Any) -> Any:
    """Return the strategy that `strategy.intake` gives as a name, a table or an instance."""
    rules: dict[str, type[BlendingStrategy]] = {"fedema": FedEMA, "fedu": FedU, "fedssl": FedSSL}
    if isinstance(given, BlendingStrategy):
        # A run's recipe records the rule by name, so a subclass's code would be lost on a resume.
        if type(given) not in rules.values():
            raise ValueError("takes only the built-in FedEMA, FedU and FedSSL, not a subclass.")
        given = given.model_dump(exclude_none=True)
    table = given if isinstance(given, dict) else {"name": given}
    if (name := str(table.get("name"))) not in rules:
        raise ValueError(f"there is no rule {name!r}. {suggest(name, rules)}")
    if "sites_per_round" in table:
        raise ValueError("set sites_per_round in [strategy] itself.")
    return validate(rules[name], table, "strategy.intake")


BlendingRule = Annotated[SerializeAsAny[BlendingStrategy], BeforeValidator(_parse_rule)]
"""The type of a setting that names a blending strategy for another strategy's local training."""


def _encoder_weights(weights: Weights) -> Weights:
    """Return the weights of the encoder and projector, which is all but the predictor's."""
    return weights.without({name for name in weights if name.startswith("predictor.")})


def _blend(shared: Weights, local: Weights, local_share: float) -> Weights:
    """Return the tensors that `local` names, interpolated from `shared` by `local_share`."""
    return shared.only(local).map(lambda start, end: start.lerp(end, float(local_share)), local)


def _replace_target(site: Site, weights: Weights) -> None:
    """Set the site's private target network to the global encoder."""
    site.private = Weights({f"target.{name}": t for name, t in _encoder_weights(weights).items()})


def _drift(start: Weights, trained: Weights) -> float:
    """Return how far a fit moved the encoder's convolution kernels."""
    return _mean_distance(start, _encoder_weights(trained), min_ndim=4)


def _distance_from_global(weights: Weights, encoder: Weights) -> float:
    """Return how far a site's encoder is from the global `weights`, or 0 if only by rounding.

    After a round in which only this site answered, the two differ by rounding alone. A scaler that
    was set from that distance would make the site keep all of its own model from then on.
    """
    distance = _mean_distance(weights, encoder, min_ndim=2)
    norm = _mean_distance(encoder.zeros(), encoder, min_ndim=2)
    return distance if distance > _ROUNDING_ERROR * norm else 0


def _mean_distance(weights: Weights, local: Weights, min_ndim: int) -> float:
    """Return the mean L2 distance between two models' tensors of `min_ndim` or more axes.

    If no tensor has so many axes, those with the most are compared.
    """
    min_ndim = min(min_ndim, max(tensor.ndim for tensor in local.values()))
    return fmean(weights[name].dist(t).item() for name, t in local.items() if t.ndim >= min_ndim)
