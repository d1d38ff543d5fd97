"""Checks and `[prepare]` at real sites: before approval, as a run of their own, and in training."""

import json

import pytest
from support.clinics import patients
from support.runs import summary

from potluck.core.errors import InputError
from potluck.network.site.session import RunSession

RECIPE = 'data.dataset = "clinic"\ntask = { kind = "classification", label = "ill" }\n'


def test_submit_refuses_a_robust_rule_that_cannot_have_enough_sites(fed):
    for site in ("north", "south", "west"):
        fed.owner(site)
    krum, median = {"rule": "krum"}, {"rule": "median"}
    with pytest.raises(InputError, match="needs 5 sites in a round, and a round may have 3"):
        fed.submit(aggregation=krum)
    with pytest.raises(InputError, match="needs 3 sites in a round, and a round may have 2"):
        fed.submit(aggregation=median, federation={"quorum": 2})
    assert fed.sam.statuses() == []
    fed.submit(aggregation=median)
    fed.submit(aggregation=krum, federation={"quorum": 5})  # two more sites may join
    assert len(fed.sam.statuses()) == 2


def test_submit_and_check_refuse_a_renamed_column_before_anyone_is_asked(fed, cli):
    fed.owner("north", rows=[{"years": row.pop("age"), **row} for row in patients("north")])
    fed.owner("south")
    fed.owner("west", rows=[row | {"dose": "some"} for row in patients("west")])
    with pytest.raises(InputError, match=r"'north' has no column 'age'.*rename\.years = \"age\""):
        fed.submit()
    assert fed.sam.statuses() == []

    (fed.folder / "recipe.toml").write_text(RECIPE)
    check = ["check", fed.folder / "recipe.toml", "--home", fed.folder / "sam", "--json"]
    assert cli(*check).status == 2
    mended = cli(*check, "--set", "prepare.sites.north.rename.years=age")
    (warning,) = json.loads(mended.out)["warnings"]
    assert "'dose' holds text at west, but numbers at north, south" in warning
    assert "no such site" in cli(*check, "--set", "prepare.sites.nort.rename.years=age").err


@pytest.mark.parametrize("secure", ["false", "true"])
def test_submit_check_runs_only_the_checks(fed, cli, secure):
    fed.site("north", rows=[row | {"age": row["age"] * 12} for row in patients("north")])
    fed.site("south")
    fed.site("west", rows=patients("south")[::-1][:35])
    fed.join("sam", "submitter")
    (fed.folder / "recipe.toml").write_text(f"{RECIPE}aggregation.secure = {secure}")
    done = cli(
        "submit", fed.folder / "recipe.toml", "--check", "--json", "--home", fed.folder / "sam"
    )
    status = json.loads(done.out)
    assert (done.status, status["state"], status["rounds_done"]) == (0, "done", 0)
    (warning,) = status["warnings"]
    assert warning.startswith("Site 'north': Column 'age' has numbers about")
    assert "sites.north.scale.age" in done.err
    sent = (fed.folder / "north" / "sent.jsonl").read_text()
    assert "checks.profile" in sent
    assert "task." not in sent
    with pytest.raises(InputError, match="left nothing"):
        fed.pull(status["id"])


def test_an_owner_reads_a_filter_in_words_and_the_site_enforces_its_minimum(fed, cli):
    north = fed.site("north", standing=False)
    north.demand(None, {"min_count": 5}, [])
    oldest = max(row["age"] for row in patients("north"))
    run = fed.submit(prepare={"where": f"age < {oldest}"})
    shown = " ".join(cli("site", "pending", "--home", fed.folder / "north").out.split())
    assert f"Only the rows are used in which 'age' is less than {oldest}." in shown
    north.approve(run, None)
    assert "fewer people than its owner's minimum of 5" in fed.wait(run, "failed").detail

    north.approve(run := fed.submit(prepare={"where": "age < 55"}), None)
    fed.wait(run)
    kept = sum(row["age"] < 55 for row in patients("north"))
    steps = summary(fed.pull(run))["sites"]["north"]["prepared"]["train"]
    assert steps == [{"step": "where", "rows_in": 60, "rows_out": kept}]


def test_a_site_from_before_the_checks_is_not_asked_for_them(fed, monkeypatch):
    answer, asked = RunSession.answer, set()

    def as_released(self, job, *arguments):
        reply = answer(self, job, *arguments)
        asked.add((self._site, job.step))
        if self._site == "north":
            reply["note"].pop("checks_data", None)
        return reply

    monkeypatch.setattr(RunSession, "answer", as_released)
    fed.site("north")
    fed.site("south")
    warnings = fed.wait(fed.submit(rounds=1)).warnings
    assert "older Potluck: north. So their data is not checked" in warnings[0]
    assert {site for site, step in asked if step.startswith("checks.")} == {"south"}
