"""The built-in strategies, to use from Python or to subclass.

Each method has a file that holds both of its halves: the coordinator's round and the sites' steps.
Only the names in `__all__` are public.
"""

from typing import TYPE_CHECKING, Any

from potluck.core.lazy_imports import LazyClasses, import_name

if TYPE_CHECKING:
    from potluck.core.schedules import RoundSchedule
    from potluck.core.strategy import Strategy
    from potluck.strategies.atc.mixing import ATCMixing
    from potluck.strategies.atc.settings import AssignSettings, ContrastSettings
    from potluck.strategies.atc.strategy import ATC
    from potluck.strategies.diloco import DiLoCo
    from potluck.strategies.ditto import Ditto
    from potluck.strategies.fedavg import FedAvg
    from potluck.strategies.fedopt import FedAdam, FedAvgM, FedOpt, FedYogi
    from potluck.strategies.fedprox import FedProx
    from potluck.strategies.fedssl import BlendingStrategy, FedEMA, FedSSL, FedU
    from potluck.strategies.pgfed import PGFed
    from potluck.strategies.scaffold import SCAFFOLD

__all__ = [
    "ATC",
    "SCAFFOLD",
    "ATCMixing",
    "AssignSettings",
    "BlendingStrategy",
    "ContrastSettings",
    "DiLoCo",
    "Ditto",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedEMA",
    "FedOpt",
    "FedProx",
    "FedSSL",
    "FedU",
    "FedYogi",
    "PGFed",
    "RoundSchedule",
]

_NAMES_BY_MODULE = {
    "core.schedules": ("RoundSchedule",),
    "core.strategy": ("Strategy",),  # programs for the first release may import it from here
    "strategies.atc.mixing": ("ATCMixing",),
    "strategies.atc.settings": ("AssignSettings", "ContrastSettings"),
    "strategies.atc.strategy": ("ATC",),
    "strategies.diloco": ("DiLoCo",),
    "strategies.ditto": ("Ditto",),
    "strategies.fedavg": ("FedAvg",),
    "strategies.fedopt": ("FedAdam", "FedAvgM", "FedOpt", "FedYogi"),
    "strategies.fedprox": ("FedProx",),
    "strategies.fedssl": ("BlendingStrategy", "FedEMA", "FedSSL", "FedU"),
    "strategies.pgfed": ("PGFed",),
    "strategies.scaffold": ("SCAFFOLD",),
}

STRATEGIES: "LazyClasses[Strategy]" = LazyClasses(
    __name__,
    {
        "fedavg": "FedAvg",
        "fedprox": "FedProx",
        "fedavgm": "FedAvgM",
        "fedadam": "FedAdam",
        "fedyogi": "FedYogi",
        "scaffold": "SCAFFOLD",
        "pgfed": "PGFed",
        "ditto": "Ditto",
        "fedssl": "FedSSL",
        "fedu": "FedU",
        "fedema": "FedEMA",
        "diloco": "DiLoCo",
        "atc": "ATC",
        "atc-mixing": "ATCMixing",
    },
)
"""The built-in strategies, by the name that a recipe gives in `strategy.name`."""


if not TYPE_CHECKING:  # a type checker that saw this function would accept any name

    def __getattr__(name: str) -> Any:
        return import_name(__name__, _NAMES_BY_MODULE, name)


def __dir__() -> list[str]:
    return __all__
