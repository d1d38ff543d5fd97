"""Who may have what of a run, as the coordinator enforces it."""

import pytest
from support.clinics import patients, write_csv
from support.federation import until
from support.raw_clients import http, order
from support.runs import records, summary

from potluck.core.errors import InputError
from potluck.network.home import MemberHome
from potluck.network.identity import Invitation
from potluck.network.site.owner import read_datasets
from potluck.network.site.policy import read_policy
from potluck.network.site.session import RunSession
from potluck.network.site.storage import read_sent


def test_by_default_nobody_else_may_train(fed):
    fed.owner("north", rights=())
    with pytest.raises(InputError, match="sam may not train on 'clinic' at north"):
        fed.submit()
    assert http(fed, "sam").post("/runs", json=order(fed).model_dump()).status_code == 403


def test_only_metadata_leaves_a_site_that_registers(fed):
    fed.owner("north", rows=[{"age": 987654, "ill": "rare disease"}])
    (offer,) = fed.sam.offers()
    assert offer.parts == {"train": {"age": "number", "ill": "text"}}
    assert not any(word in offer.model_dump_json() for word in ("987654", "rare", ".csv"))


def test_a_models_rights_are_the_intersection_of_its_datasets(fed, caplog):
    north, south = fed.site("north", ["train"]), fed.site("south", ["train"])
    run = fed.submit(rounds=1)
    fed.wait(run)
    with pytest.raises(InputError, match=r"neither .* Ask north, south\."):
        fed.pull(run)

    def pulled(at_north, at_south):
        north.allow("sam", None, at_north, False, None)
        south.allow("sam", None, at_south, False, None)
        out = fed.pull(run)
        measured = {line["site"] for line in records(out)}
        assert summary(out)["sites"].keys() == measured - {None}
        assert bool(summary(out)["metrics"]) == bool(summary(out)["best"]) == (None in measured)
        return {path.name for path in out.iterdir() if path.is_dir()}, measured

    both = ["download", "metrics"]
    assert pulled(both, both) == ({"model", "best", "checkpoints"}, {"north", "south", None})
    assert "withheld" not in caplog.text
    assert pulled(both, ["download"]) == ({"model", "best"}, {"north"})
    assert "metrics: withheld by south" in caplog.text
    assert pulled(["metrics"], both) == (set(), {"north", "south", None})
    assert "model: withheld by north" in caplog.text
    for name in ("model/model.safetensors", "checkpoints/rounds.jsonl", "%2e%2e/plan.json"):
        assert http(fed, "sam").get(f"/runs/{run}/files/{name}").status_code == 404

    assert {line["site"] for line in records(fed.pull(run, "south"))} == {"south"}
    with pytest.raises(InputError, match="no run"):
        fed.pull(run, "eve")
    for owner in (north, south):
        owner.allow("*", None, ["download"], False, None)
    fed.revoke("south")  # its last word still binds
    assert (fed.pull(run, "eve") / "model").exists()


def test_the_training_loss_is_a_metric_too(fed):
    north = fed.site("north", ["train", "download"])
    run = fed.submit(rounds=100_000)
    assert until(lambda: (status := fed.status(run)).rounds_done and status).loss is None
    north.allow("sam", None, ["train", "metrics"], True, None)
    assert fed.status(run).loss > 0


def test_a_site_that_approved_but_never_answered_has_no_say_over_the_model(fed):
    fed.site("north")
    south = fed.owner("south", ["train"])
    run = fed.submit(rounds=1, federation={"quorum": 1, "deadline": 0.2})
    south.policy_sync.sync()
    fed.wait(run)
    assert fed.doing(run, "south").startswith("took no part. It did not ")
    assert (fed.pull(run) / "model").exists()


def test_logs_stay_at_the_site_until_its_owner_names_a_reader(fed):
    north, rows = fed.site("north"), patients("north")
    rows[3]["dose"] = "Mrs Secret"
    write_csv(fed.folder / "north.csv", rows)
    run = fed.submit()
    assert "Secret" not in fed.wait(run, "failed").model_dump_json()
    assert "Secret" in (north.home.path / "runs" / run / "error.log").read_text()
    assert "Secret" not in f"{read_sent(north.home)} {fed.store.runs.stands(run)}"

    north.allow("eve", None, ["logs"], False, None)
    fed.sam.resume(run)
    assert "Secret" not in fed.wait(run, "failed").model_dump_json()
    assert "Secret" not in fed.runs("ada", "administrator").status(run).model_dump_json()
    assert "Secret" in fed.runs("eve").status(run).sites[0].log


def test_a_log_stays_at_the_site_if_its_reader_was_removed_during_the_step(fed, monkeypatch):
    def fail_after_a_change_of_mind(*arguments):
        north.allow("sam", None, ["train"], True, None)
        raise ValueError("Mrs Secret")

    monkeypatch.setattr(RunSession, "answer", fail_after_a_change_of_mind)
    north = fed.site("north", ["train", "logs"])
    fed.wait(run := fed.submit(), "failed")
    assert "Secret" not in f"{read_sent(north.home)} {fed.store.runs.stands(run)}"


def test_registering_data_again_undoes_no_decision_that_was_made_while_it_was_read(fed):
    north = fed.owner("north")
    again = read_datasets(north.home, {"train": [f"clinic={fed.folder / 'north.csv'}"]}, {}, None)
    north.allow("sam", None, [], False, None)
    north.demand(None, {"secure": True}, [])
    decided = read_policy(north.home)
    north.add(again, {}, {})
    assert read_policy(north.home) == decided


def test_a_name_that_comes_back_in_another_role_offers_no_data(fed):
    fed.owner("north"), fed.owner("south")
    fed.revoke("south")
    MemberHome(fed.folder / "anew").join(Invitation.parse(fed.invite("south", "submitter")), None)
    assert [offer.site for offer in fed.sam.offers()] == ["north"]
    with pytest.raises(InputError, match="No site 'south'"):
        fed.submit(federation={"sites": ["south"]})


def test_a_column_that_a_site_lacks_is_found_before_training(fed):
    fed.site("north")
    fed.site("south", rows=[{"years": row.pop("age")} | row for row in patients("south")])
    with pytest.raises(InputError, match=r"'south' has no column 'age'.* It has 'years'"):
        fed.submit(task={"features": ["age", "dose"]})
    with pytest.raises(InputError, match=r"has no column '(age|years)', unlike site"):
        fed.submit()
