"""With `--json`, standard output is one JSON value, which says what the plain output says."""

import csv
import json
import re
import shlex
from statistics import fmean, stdev

import pytest
from docs.pages import ROOT
from promises.commands import commands
from support import runs
from support.clinics import SIZES
from support.federation import Federation

from potluck.cli.output import print_json


def promised():
    """Each command's keys, from the manual's table."""
    page = (ROOT / "docs" / "compatibility.md").read_text("utf-8")
    rows = re.findall(r"(?m)^\| (`.*) \| .* \| (.*) \|$", page)
    named = re.compile("`(.*?)`").findall
    return {command: set(named(keys)) for own, keys in rows for command in named(own)}


@pytest.fixture
def printed(cli):
    def run(*arguments):
        done = cli(*arguments, "--json")
        assert done.status == 0, done.err
        value = json.loads(done.out, parse_constant=pytest.fail)
        command = " ".join(arguments[: 2 if arguments[0] == "site" else 1])
        for item in value if isinstance(value, list) else [value]:
            assert promised()[command] <= item.keys()
        return value

    return run


def test_the_manual_lists_every_command_that_prints_json():
    taking = [name for name, own in commands() if any("--json" in p.opts for p in own.params)]
    assert {name.removeprefix("potluck ") for name in taking} == promised().keys()


def test_what_json_lacks_is_null_and_control_characters_are_escaped(capsys):
    print_json({"loss": float("nan"), "site": "\x1b[2J\u202e"})
    out = capsys.readouterr().out
    assert json.loads(out) == {"loss": None, "site": "\x1b[2J\u202e"}
    assert out.replace("\n", "").isprintable()


def test_a_run_with_its_scores_and_predictions(cli, printed, clinics, tmp_path):
    scored = "--set", "contributions.held_out=west.csv"
    assert printed("run", clinics, "--out", "run", *scored) == runs.summary(tmp_path / "run")
    for command in (("scores", "run", "--last"), ("predict", "run", clinics.with_name("west.csv"))):
        rows = [{key: str(value) for key, value in row.items()} for row in printed(*command)]
        assert rows == list(csv.DictReader(cli(*command).out.splitlines())) != []


def test_a_check_and_published_checkpoints(cli, printed, clinics):
    assert printed("check", clinics)["sites"].keys() == SIZES.keys()
    cli("run", clinics, "--out", "run", "--set", "rounds=2", "--set", "hub.every=1")
    assert printed("hub", "run/hub")["latest_epoch"] == 2


def test_a_comparison_over_seeds(printed, clinics):
    seeds = [printed("run", clinics, "--out", n, "--set", f"seed={n}") for n in range(2)]
    losses = [summary["metrics"]["loss"] for summary in seeds]
    compared = printed("report", "0", "1")
    (setting,) = compared["settings"]
    assert (compared["report"], setting["runs"]) == ("comparison.html", ["0", "1"])
    assert setting["metrics"]["loss"] == pytest.approx(
        {"mean": fmean(losses), "std": stdev(losses)}
    )
    (alone,) = printed("report", "0")["settings"]
    assert alone["metrics"]["loss"] == {"mean": losses[0], "std": None}


@pytest.fixture
def fed(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    federation = Federation(tmp_path / "federation")
    yield federation
    federation.stop()


def test_a_run_that_waits_for_its_owner(cli, printed, fed, clinics):
    north = "--home", fed.owner("north", standing=False).home.path
    sam = "--home", fed.join("sam", "submitter").path
    me = printed("whoami", *sam)
    assert (me["name"], me["role"]) == ("sam", "submitter")
    assert cli("whoami", *sam).out.split()[-2:] == [me["url"], me["fingerprint"]]

    assert printed("site", "pins", *north)["members"]["sam"]["state"] == "unpinned"
    cli("site", "pin", "sam", me["fingerprint"], *north)
    pinned = {"fingerprint": me["fingerprint"], "state": "pinned", "differs": False}
    assert printed("site", "pins", *north) == {"require": False, "members": {"sam": pinned}}
    demanded = printed("site", "demand", "--min-count", 2, *north)
    assert (demanded["dataset"], demanded["demands"]["min_count"]) == ("clinic", 2)
    assert demanded["epsilon_spent"] == {"record": 0, "site": 0}

    code = "from potluck.strategies import FedAvg\nclass Mine(FedAvg): pass\n"
    clinics.with_name("mine.py").write_text(code)
    changes = "--set=data.dataset=clinic", "--set=strategy.name=mine.py:Mine"
    run = printed("submit", clinics, *changes, *sam)["id"]
    assert [status["id"] for status in printed("status", *sam)] == [run]
    assert [offer["site"] for offer in printed("datasets", *sam)] == ["north"]
    (waiting,) = printed("site", "pending", *north)
    assert (waiting["id"], waiting["submitter"], waiting["dataset"]) == (run, "sam", "clinic")
    shown = printed("approve", run, "--store", fed.store.path)
    assert (shown["code"], shown["files"]) == (waiting["code"], {"mine.py": code})

    plain = cli("site", "pending", *north).out
    assert waiting["explanation"]["What will run"][0] in plain
    pasted = next(line for line in plain.splitlines() if line.startswith("potluck site approve"))
    assert cli(*shlex.split(pasted)[1:]).status == 0
    assert printed("site", "pending", *north) == []
    assert printed("site", "sent", *north)[0]["what"] == "dataset"
    assert "sam" in {entry["actor"] for entry in printed("audit", "--store", fed.store.path)}
