"""FedProx (Li et al. 2020, arXiv:1812.06127)."""

from potluck.core.settings import Positive
from potluck.core.strategy import Fit, Iteration, Site
from potluck.core.weights import Weights
from potluck.strategies.fedavg import FedAvg


class FedProx(FedAvg):
    """FedAvg with mu/2 * |w - w_global|^2 added to each site's loss, to limit its drift."""

    name: str = "fedprox"
    mu: Positive = 0.01
    """How strongly a site is pulled back to the global model."""

    def fit(self, site: Site, weights: Weights) -> Fit:
        anchor = weights.parameters.to(site.device)

        def pull_back(now: Iteration) -> None:
            for name, gradient in now.gradients.items():
                gradient.add_(now.parameters[name] - anchor[name], alpha=self.mu)

        return site.fit(weights, edit_gradients=pull_back)
