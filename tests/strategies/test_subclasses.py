"""The built-in strategies as public classes: used from Python, and subclassed."""

import inspect

import pytest
import torch
from support import runs
from support.runs import without_report  # noqa: F401
from support.stripes import write_sites

import potluck
from potluck import InputError, strategies
from potluck.strategies import SCAFFOLD, STRATEGIES, FedAvg, FedEMA, FedOpt, PGFed

OWN_STRATEGY = """
from potluck.strategies import FedAvg


class Scaled(FedAvg):
    factor: float = 1.0

    def update(self, state, delta):
        return super().update(state, self.factor * delta)
"""


class Scaled(FedAvg):
    factor: float = 1.0

    def update(self, state, delta):
        return super().update(state, self.factor * delta)


def test_every_built_in_strategy_is_exported_with_its_methods_documented():
    exported = [getattr(strategies, name) for name in strategies.__all__]
    assert set(STRATEGIES.values()) <= set(exported)
    assert all(kind.model_fields["name"].default == name for name, kind in STRATEGIES.items())
    for kind in exported:
        assert kind.__doc__, kind
        for name, member in vars(kind).items():
            if inspect.isfunction(member) and not name.startswith("_"):
                assert member.__doc__, f"{kind.__name__}.{name}"


@pytest.mark.parametrize("source", ["file", "python"])
def test_a_subclass_runs_resumes_and_predicts(clinics, tmp_path, source):
    clinics.with_name("own.py").write_text(OWN_STRATEGY)
    strategy = {"name": "own.py:Scaled", "factor": 0.5} if source == "file" else Scaled(factor=0.5)
    for rounds in (2, 4):
        potluck.run(clinics, out=tmp_path / "own", strategy=strategy, rounds=rounds, workers=1)

    # Without momentum, FedAvgM is FedAvg with a learning rate at the coordinator.
    same = {"name": "fedavgm", "momentum": 0, "lr": 0.5}
    potluck.run(clinics, out=tmp_path / "built-in", strategy=same, rounds=4)
    assert runs.model_bytes(tmp_path / "own") == runs.model_bytes(tmp_path / "built-in")

    clinics.with_name("own.py").unlink()
    rows = clinics.with_name("west.csv")
    assert potluck.predict(tmp_path / "own", rows) == potluck.predict(tmp_path / "built-in", rows)


def test_an_instance_is_the_same_run_as_its_name(clinics, tmp_path):
    potluck.run(clinics, out=tmp_path / "parts", strategy=SCAFFOLD(lr=0.5), rounds=2)
    for out in ("parts", "whole"):
        potluck.run(clinics, out=tmp_path / out, strategy={"name": "scaffold", "lr": 0.5})
    assert runs.model_bytes(tmp_path / "parts") == runs.model_bytes(tmp_path / "whole")


def test_a_new_optimiser_needs_only_its_direction(clinics):
    class Doubled(FedOpt):
        def direction(self, state, delta):
            return state, 2 * delta

    doubled = potluck.run(clinics, strategy=Doubled(lr=0.5)).model.state_dict()
    torch.testing.assert_close(doubled, potluck.run(clinics).model.state_dict(), rtol=0, atol=0)


def test_a_subclass_is_refused_wherever_its_base_is(clinics):
    class Mine(PGFed):
        pass

    with pytest.raises(InputError, match=r"each site's own '?gradient"):
        potluck.run(clinics, strategy=Mine(), aggregation={"secure": True})


def test_fedema_accepts_a_subclass_of_the_self_supervised_task(tmp_path):
    recipe = write_sites(tmp_path)
    code = "from potluck.tasks import SelfSupervised\nclass Mine(SelfSupervised): pass\n"
    (tmp_path / "own.py").write_text(code)
    built_in = potluck.run(recipe(strategy={"name": "fedema"}))
    own = potluck.run(recipe(strategy={"name": "fedema"}, task={"kind": "own.py:Mine"}))
    torch.testing.assert_close(own.model.state_dict(), built_in.model.state_dict(), rtol=0, atol=0)


def test_pgfed_takes_an_instance_of_a_built_in_rule_but_no_subclass():
    by_table = PGFed(intake={"name": "fedema", "scaler": 2.0})
    assert PGFed(intake=FedEMA(scaler=2.0)).model_dump() == by_table.model_dump()

    class Mine(FedEMA):
        pass

    with pytest.raises(ValueError, match="not a subclass"):
        PGFed(intake=Mine())
