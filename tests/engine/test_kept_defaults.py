from pathlib import Path

from potluck.engine.recipes.parsing import parse_recipe, with_defaults
from potluck.strategies import FedProx


class Inherits(FedProx):
    pass


class Redefines(FedProx):
    mu: float = 0.5


def kept_mu(strategy):
    tables = {"data": {"path": "a.csv"}, "task": {"kind": "classification", "label": "y"}}
    recipe = parse_recipe(tables | {"strategy": strategy}, Path())
    return with_defaults(recipe, {("strategy", "mu"): 0.123}).strategy.mu


def test_an_object_keeps_a_former_default_only_for_a_key_that_potluck_defines():
    assert [kept_mu(kind()) for kind in (FedProx, Inherits, Redefines)] == [0.123, 0.123, 0.5]
