"""FedAvg with an optimiser at the coordinator, for which the mean change is a negative gradient.

FedAvgM is from Hsu et al. 2019 (arXiv:1909.06335). FedAdam and FedYogi follow Algorithm 2 of
Reddi et al. 2021 (arXiv:2003.00295): no bias correction, and a second moment that starts at tau^2.
"""

from abc import abstractmethod

from torch import Tensor

from potluck.core.settings import Positive, Share
from potluck.core.strategy import State
from potluck.core.weights import Weights
from potluck.strategies.fedavg import FedAvg


class ServerOptimizer(FedAvg):
    """Steps the parameters. Buffers are averaged: momentum could make a variance negative."""

    lr: Positive = 1.0
    """The coordinator's learning rate."""

    def update(self, state: State, delta: Weights) -> State:
        state, direction = self.direction(state, delta.parameters)
        return state.replace(weights=state.weights + (self.lr * direction | delta.buffers))

    @abstractmethod
    def direction(self, state: State, delta: Weights) -> tuple[State, Weights]:
        """The optimiser's new state, and the way that the parameters should go."""


class FedAvgM(ServerOptimizer):
    """Momentum on the mean change."""

    name: str = "fedavgm"
    momentum: Share = 0.9
    """The share of the last step that is kept."""

    def start(self, weights: Weights) -> State:
        return State(weights, velocity=weights.parameters.zeros())

    def direction(self, state: State, delta: Weights) -> tuple[State, Weights]:
        velocity = self.momentum * state.velocity + delta
        return state.replace(velocity=velocity), velocity


class FedAdam(ServerOptimizer):
    """Adam on the mean change."""

    name: str = "fedadam"
    lr: Positive = 0.01
    """The coordinator's learning rate."""
    beta1: Share = 0.9
    """The decay of the first moment."""
    beta2: Share = 0.99
    """The decay of the second moment."""
    tau: Positive = 1e-3
    """Added to the divisor. The smaller it is, the more adaptive the step."""

    def start(self, weights: Weights) -> State:
        zeros = weights.parameters.zeros()
        return State(weights, first=zeros, second=zeros.map(lambda zero: zero + self.tau**2))

    def direction(self, state: State, delta: Weights) -> tuple[State, Weights]:
        first = self.beta1 * state.first + (1 - self.beta1) * delta
        second = state.second.map(self.next_second_moment, delta.map(Tensor.square))
        direction = first.map(lambda m, v: m / (v.sqrt() + self.tau), second)
        return state.replace(first=first, second=second), direction

    def next_second_moment(self, second: Tensor, square: Tensor) -> Tensor:
        return self.beta2 * second + (1 - self.beta2) * square


class FedYogi(FedAdam):
    """FedAdam whose second moment changes additively, so that steps do not suddenly grow."""

    name: str = "fedyogi"

    def next_second_moment(self, second: Tensor, square: Tensor) -> Tensor:
        return second - (1 - self.beta2) * square * (second - square).sign()
