"""How sites learn together: one file for each method, with both of its halves."""

from potluck.core.strategy import Strategy
from potluck.strategies.atc.mixing import MixingATC
from potluck.strategies.atc.strategy import ATC
from potluck.strategies.diloco import DiLoCo
from potluck.strategies.ditto import Ditto
from potluck.strategies.fedavg import FedAvg
from potluck.strategies.fedopt import FedAdam, FedAvgM, FedYogi
from potluck.strategies.fedprox import FedProx
from potluck.strategies.intake import FedEma, FedSsl, FedU
from potluck.strategies.pgfed import PGFed
from potluck.strategies.scaffold import Scaffold

STRATEGIES: dict[str, type[Strategy]] = {
    strategy.model_fields["name"].default: strategy
    for strategy in (
        FedAvg,
        FedProx,
        FedAvgM,
        FedAdam,
        FedYogi,
        Scaffold,
        PGFed,
        Ditto,
        FedSsl,
        FedU,
        FedEma,
        DiLoCo,
        ATC,
        MixingATC,
    )
}
