"""Federations that earlier releases stored, which must open and go on for ever."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from support.browsing import Visitor
from support.runs import records, summary
from support.steps import built_in_steps

import potluck
from potluck.core.formats import FORMAT
from potluck.network.coordinator.store import DATABASE_FILE, CoordinatorStore
from potluck.network.coordinator.store.database import MIGRATIONS
from potluck.network.identity import Invitation, key_fingerprint
from potluck.network.recipes import ReceivedRecipe, pack_recipe
from potluck.network.site.privacy_budget import open_ledger

FIXTURES = Path(__file__).with_name("fixtures")
SITES = ("north", "south")


@pytest.fixture(params=range(1, max(FORMAT, len(MIGRATIONS)) + 1))
def stored(request, tmp_path):
    """A copy, where the `fed` fixture looks for its folder."""
    return shutil.copytree(FIXTURES / f"format-{request.param}", tmp_path / "federation-0")


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


@pytest.fixture
def fed(stored, federate, cli):
    """Served on a free port. Its members do what they would after any move."""
    fed = federate(keep_days=10**7)
    for name in ("sam", *SITES):
        fed.home(name).redirect(fed.store.address.url, None)
    for site in SITES:
        data = [f"--data={name}={stored / site}.csv" for name in ("clinic", "registry")]
        assert cli("site", "add", *data, "--home", stored / site).status == 0
    return fed


def spent(fed):
    return {s: open_ledger(fed.home(s), "registry", "record").total("registry") for s in SITES}


def test_it_opens_whole(fed, expected, cli, tmp_path):
    members, runs = fed.store.members.all(), expected["runs"]
    assert {member.name: key_fingerprint(member.key) for member in members} == expected["keys"]
    assert [member.name for member in members if member.revoked] == ["gone"]
    replaced = [change.old for change in fed.store.members.key_changes("sam")]
    assert replaced == expected.get("replaced keys", [])
    assert fed.store.runs.deleted() == expected.get("deleted", [])
    assert cli("audit", "--store", fed.store.path, "--expect", expected["audit"]).status == 0
    invitation = Invitation.parse(expected["invitation"])
    address = replace(invitation.address, url=fed.store.address.url)
    fed.home("west").join(replace(invitation, address=address), None)

    offers = {(offer.site, offer.name): offer for offer in fed.sam.offers()}
    assert offers.keys() == {(site, name) for site in SITES for name in ("clinic", "registry")}
    assert offers["south", "registry"].description == "Made-up patients."
    assert offers["south", "registry"].permissions.download == ["sam"]
    states = {status.id: status.state for status in fed.sam.statuses()}
    assert [states[run] for run in runs.values()] == ["done", "running", "running", "waiting"]

    north = "--home", fed.home("north").path

    def at_north(*command):
        return json.loads(cli("site", *command, "--json", *north).out)

    demands = at_north("demand", "--dataset", "registry")["demands"]
    assert (demands["budget"], demands["min_cohort"]) == (10, 2)
    pins = at_north("pins")["members"]
    for name, state in (("sam", "pinned"), ("south", "first-seen")):
        assert (pins[name]["fingerprint"], pins[name]["state"]) == (expected["keys"][name], state)
    assert spent(fed) == pytest.approx(expected["spent"], rel=0.02)
    replies = [entry for entry in at_north("sent") if entry.get("step") == "strategy.train"]
    assert [reply["round"] for reply in replies if reply["run"] == runs["private"]] == [1, 2, 3]

    pulled = fed.pull(runs["personal"])
    assert summary(pulled)["metrics"] == expected["metrics"]
    assert (pulled / "report.html").exists()
    shown = Visitor(fed, "sam").read(f"/runs/{runs['personal']}")
    assert f"{expected['metrics']['accuracy']:.1%}" in shown
    assert cli("site", "export", runs["personal"], "own", *north).status == 0
    predicted = potluck.predict(tmp_path / "own", fed.folder / "north.csv").to_pylist()
    for row, wanted in zip(predicted[:3], expected["predictions"], strict=True):
        assert {column: row[column] for column in wanted} == pytest.approx(wanted, abs=1e-4)


def test_its_runs_go_on_to_their_ends(fed, expected, cli):
    runs, code = expected["runs"], ("--code", expected["code"])
    assert cli("approve", runs["coded"], *code, "--store", fed.store.path).status == 0
    approval = cli("site", "approve", runs["coded"], *code, "--home", fed.home("south").path)
    assert approval.status == 0
    for site in SITES:
        fed.start(site)
    for run in runs.values():
        fed.wait(run)
    private, secure, coded = (fed.pull(runs[name]) for name in ("private", "secure", "coded"))

    assert summary(secure)["metrics"]["loss"] == pytest.approx(expected["secure loss"], rel=1e-4)
    assert [line["round"] for line in records(secure, split="train", site=None)] == [1, 2, 3, 4]
    assert summary(private)["rounds_done"] == 4
    for site, total in spent(fed).items():
        assert expected["spent"][site] < total <= 4
        assert total == pytest.approx(summary(private)["privacy"]["sites"][site]["epsilon"])
    assert 0 < summary(coded)["metrics"]["brier"] < 1


def test_the_same_recipe_travels_with_no_key_that_its_sites_would_not_know(stored):
    """So a new key defaults to None."""

    def keys(table):
        inner = {f"{k}.{key}" for k, v in table.items() if isinstance(v, dict) for key in keys(v)}
        return table.keys() | inner

    with closing((store := CoordinatorStore(stored / "store")).database):
        for run in store.runs.all():
            if not run.order.code:
                tables, _ = pack_recipe(ReceivedRecipe(run.signed).preview)
                assert keys(tables) == keys(run.order.recipe)


def test_its_sites_would_understand_every_step_that_they_knew(stored):
    now = built_in_steps()
    for step, then in json.loads((stored / "steps.json").read_text()).items():
        assert now.get(step) == then, step


@pytest.mark.parametrize(
    ("name", "command"),
    [
        (f"store/{DATABASE_FILE}", "audit"),
        ("sam/member.json", "status"),
        ("north/member.json", "site start"),
        ("north/policy.json", "site pins"),
        ("north/privacy.json", "site demand --dataset registry"),
    ],
)
def test_a_newer_format_is_refused_and_left_as_it_is(stored, cli, name, command):
    path = stored / name
    if path.name == DATABASE_FILE:
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 99")
    else:
        path.write_text(json.dumps({"format": 99, "anything": "else"}))
    before = path.read_bytes()
    refused = cli(
        *command.split(), "--store" if path.name == DATABASE_FILE else "--home", path.parent
    )
    assert (refused.status, "newer format (99)" in refused.err) == (2, True), refused.err
    assert "Upgrade Potluck" in refused.err
    assert path.read_bytes() == before
