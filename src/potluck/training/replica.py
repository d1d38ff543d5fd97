"""One model in memory, into and out of which weights are copied."""

import torch
from torch import Tensor, nn

from potluck.core.errors import InputError
from potluck.core.seeds import derive_seed
from potluck.core.weights import Weights
from potluck.models.huggingface.adapters import is_lora_factor
from potluck.tasks.base import Objective
from potluck.training.devices import CPU, seed_globals


class Replica:
    """A process's copy of the network.

    Every party builds the same network from the seed, so frozen parameters never travel. The shared
    tensors are the trainable parameters and the buffers in the model's `state_dict`. A tensor that
    is tied to several names is shared under only one.
    """

    def __init__(self, objective: Objective, seed: int, device: torch.device | None = None) -> None:
        """Build the network. Without a `device`, it is only for reading and saving weights."""
        seed_globals(derive_seed(seed, "model"), CPU)
        model = objective.build()
        self._values_outside = objective.values_outside_network
        self.model = (
            objective.place_network_on_device(model, device) if device else model.to(CPU)
        ).eval()
        saved = self.model.state_dict().keys()
        if any(nn.parameter.is_lazy(parameter) for parameter in self.model.parameters()):
            raise InputError("The model has lazy layers. Give them sizes, or call it once first.")
        self.parameters = Weights(
            {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        )
        self._buffer_names = [name for name, _ in self.model.named_buffers() if name in saved]
        self.private = Weights({})
        """The initial values of the tensors that stay at each site."""
        if not self.parameters:
            raise InputError("The model has no parameter to train.")

    @property
    def names(self) -> list[str]:
        """The names of the trainable parameters and of the saved buffers."""
        return [*self.parameters, *self._buffer_names]

    @property
    def values(self) -> int:
        """How many numbers the parameters hold, frozen ones included."""
        return self._values_outside + sum(p.numel() for p in self.model.parameters())

    def _shared(self) -> dict[str, Tensor]:
        # Buffers are looked up each time, since a module may replace one instead of changing it.
        buffers = {name: self.model.get_buffer(name) for name in self._buffer_names}
        return {**self.parameters, **buffers}

    def read(self) -> Weights:
        """Return a copy, on the CPU, of the trainable parameters and the saved buffers."""
        tensors = {
            name: tensor.detach().to(CPU, copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self._shared().items()
        }
        return Weights(tensors, self._buffer_names)

    @torch.no_grad()
    def write(self, weights: Weights) -> None:
        """Copy weights into the network. They must have exactly the tensors in `names`.

        A LoRA adapter takes the rank that it has in `weights`.
        """
        shared = self._shared()
        if unmatched := shared.keys() ^ weights.keys():
            raise ValueError(f"The weights do not fit the model at: {', '.join(sorted(unmatched))}")
        for name, tensor in shared.items():
            if tensor.shape != weights[name].shape and is_lora_factor(name):
                tensor.data, tensor.grad = tensor.new_empty(weights[name].shape), None
            tensor.copy_(weights[name])
