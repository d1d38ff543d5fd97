"""PyTorch's SGD update without `torch.optim.Optimizer` around it.

That class imports PyTorch's compiler, which takes two seconds, and wraps each step in hooks that
cost a small model a tenth of its time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd


class Sgd:
    def __init__(
        self, parameters: list[Tensor], lr: float, momentum: float, weight_decay: float
    ) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": parameters, "lr": lr}]
        self._momentum = momentum
        self._weight_decay = weight_decay
        self._velocities: dict[Tensor, Tensor | None] = {}

    def state_dict(self) -> dict[str, Any]:
        velocities = enumerate(map(self._velocities.get, self.param_groups[0]["params"]))
        return {"state": {n: {"momentum_buffer": v} for n, v in velocities if v is not None}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for number, entry in saved["state"].items():
            parameter = self.param_groups[0]["params"][number]
            self._velocities[parameter] = entry["momentum_buffer"].to(parameter)

    def step(self) -> None:
        (group,) = self.param_groups
        used = [parameter for parameter in group["params"] if parameter.grad is not None]
        velocities = [self._velocities.get(p) for p in used] if self._momentum else []
        with torch.no_grad():
            sgd(
                used,
                [parameter.grad for parameter in used],
                velocities,
                has_sparse_grad=any(parameter.grad.is_sparse for parameter in used),
                foreach=bool(used) and used[0].is_cuda,
                lr=group["lr"],
                momentum=self._momentum,
                weight_decay=self._weight_decay,
                dampening=0,
                nesterov=False,
                maximize=False,
            )
        self._velocities.update(zip(used, velocities, strict=False))
