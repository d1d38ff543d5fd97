"""A strategy of your own: FedNova (Wang et al. 2020, arXiv:2007.07481), for plain SGD.

A site with more rows takes more steps in an epoch, and so pulls FedAvg further than its share.
Here each site sends its change per step, and the model moves by the mean number of steps.

    potluck run RECIPE --set strategy.name=/path/to/own_strategy.py:FedNova
"""

from potluck import Mean, Reply, Strategy, step


class FedNova(Strategy):
    lr: float = 1.0
    """A setting, which a recipe gives under [strategy]."""

    def round(self, state, fed):  # runs at the coordinator
        out = fed.call(self.train, fed.sample(), send={"weights": state.weights})
        change = self.lr * out["steps"] * out["per_step"]
        return state.replace(weights=state.weights + (change | out["buffers"]))

    @step(per_step=Mean(), steps=Mean(), buffers=Mean())
    def train(self, site, weights):  # runs at each site
        fit = site.fit(weights)
        change = fit.weights - weights
        return Reply(
            per_step=change.parameters / fit.steps,
            steps=fit.steps,
            buffers=change.buffers,
            weight=site.size,
        )
