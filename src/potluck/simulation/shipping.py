"""Send a host to a worker that cannot be forked, with its examples in shared memory."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch

from potluck.core.errors import InputError
from potluck.engine.host import Host
from potluck.simulation.mailbox import Mailbox, Slip


@dataclass
class Shipment:
    """Called in the worker, it gives the host. Only one user's own processes exchange it."""

    outline: bytes
    box: Mailbox
    slip: Slip

    def __call__(self) -> Host:
        tensors = self.box.get(self.slip)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, slot: int) -> torch.Tensor:
                return tensors[slot]  # type: ignore[no-any-return]

        recipe, sites, states, agreed = Unpickler(io.BytesIO(self.outline)).load()
        host = Host(recipe, sites, states)
        host.adopt(agreed)
        return host


def ship(host: Host) -> Shipment:
    tensors: dict[int, tuple[int, torch.Tensor]] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            if type(value) is not torch.Tensor:
                return None
            return tensors.setdefault(id(value), (len(tensors), value))[0]

    outline = io.BytesIO()
    try:
        Pickler(outline).dump((host.recipe, host.sites, host.states, host.agreed))
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"The run's objects cannot be sent to worker processes ({error}). Use one worker."
        ) from error
    box = Mailbox()
    return Shipment(outline.getvalue(), box, box.put([tensor for _, tensor in tensors.values()]))
