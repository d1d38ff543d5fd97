"""Deleting runs, replacing keys, and names that pass to new holders."""

import json
from pathlib import Path

import pytest
from support.clinics import patients, write_csv
from support.federation import USUAL, until
from support.raw_clients import http, order

from potluck.core.errors import InputError
from potluck.network import key_replacement
from potluck.network.coordinator import deletion
from potluck.network.follow_ups import submit_more_rounds
from potluck.network.home import MemberHome
from potluck.network.identity import Invitation, SigningKey, key_fingerprint
from potluck.network.key_changes import KeyChange, latest_fingerprint
from potluck.network.site.owner import SiteOwner, read_datasets
from potluck.network.site.policy import read_policy


def new_holder(fed, name, role):
    """Revoke a member, and return the home of somebody else who joins under its name."""
    fed.revoke(name)
    (home := fed.home(f"new {name}")).join(Invitation.parse(fed.invite(name, role)), None)
    return home


def test_deleting_a_run_leaves_only_its_audit_entries(fed, cli):
    def delete(run, name="sam"):
        return cli("delete", run, "--home", fed.home(name).path)

    fed.site("north")
    signed = order(fed, nonce="a-telltale-nonce")
    fed.wait(run := fed.sam.send(signed))
    fed.owner("south", standing=False)
    waiting = fed.submit()
    assert "all 16 characters" in delete(run[:6]).err
    assert "submitter or an administrator" in delete(run, "north").err
    assert "has not ended" in delete(waiting).err
    assert delete(run).out == f"Run {run} is deleted.\n"

    assert not fed.store.run_folder(run).exists()
    assert [status.id for status in fed.sam.statuses()] == [waiting]
    assert "There is no run" in delete(run).err
    assert not any(b"a-telltale" in p.read_bytes() for p in fed.store.path.glob("store.sqlite*"))
    assert f'sam: delete run run="{run}"' in cli("audit", "--store", fed.store.path).out
    with pytest.raises(InputError, match="was deleted"):
        fed.sam.send(signed)


def test_a_site_cleans_up_after_a_failed_run_that_is_deleted(fed):
    north = fed.site("north")
    fed.wait(run := fed.submit(local={"lr": 1e30}), "failed")
    deletion.delete_run(fed.store, run, "sam")
    until((north.home.path / "runs" / run / "ended").exists)


def test_folds_are_deleted_with_their_run_and_not_alone(fed, cli):
    fed.owner("north", standing=False)
    fed.sam.cancel(run := fed.submit(evaluate={"folds": 2}))
    fold = fed.sam.statuses()[0].id
    assert f"fold of run {run}" in cli("delete", fold, "--store", fed.store.path).err
    assert cli("delete", run, "--store", fed.store.path).out.count("is deleted") == 3
    assert fed.sam.statuses() == []


@pytest.mark.slow
def test_retention_deletes_runs_that_ended_long_enough_ago(fed, cli):
    def retention(*arguments):
        return cli("retention", *arguments, "--store", fed.store.path)

    def age(run, days):
        fed.store.database.rows("UPDATE runs SET ended = ended - ? WHERE id = ?", days * 86400, run)

    north = fed.site("north")
    old, recent = (fed.wait(fed.submit(rounds=1)).id for _ in range(2))
    age(old, 31), age(recent, 29)
    assert "for ever" in retention().out
    for wrong in ("0", "nan", "a year"):
        assert "above 0" in retention(wrong).err
    assert f"at once: {old}." in retention(30).err
    assert "30 days" in retention(30, "--yes").out
    assert [status.id for status in fed.sam.statuses()] == [recent]

    north.allow("sam", None, USUAL, False, None)
    longer = submit_more_rounds(fed.sam, recent, 2)
    age(recent, 2)
    assert deletion.expired_runs(fed.store, 30) == []
    north.approve(longer, None)
    fed.wait(longer)
    until(lambda: not fed.store.run_folder(recent).exists())
    assert fed.store.audit.entries()[-1].actor == "(retention)"
    assert (fed.pull(longer) / "model").exists()


@pytest.mark.slow
def test_a_replaced_key_keeps_its_rights_and_its_pins(fed, cli):
    def replace(name):
        return cli("replace-key", "--home", fed.home(name).path)

    north, south = fed.site("north"), fed.owner("south")
    fed.wait(before := fed.submit(rounds=1, federation={"sites": ["north"]}))
    north.pin("south", key_fingerprint(south.home.key.public))
    waiting, stale = fed.submit(), fed.sam
    assert f"depend on your present key: {waiting}" in replace("sam").err
    assert "Stop it first" in replace("north").err
    fed.sam.cancel(waiting)
    for name in ("sam", "sam", "south"):
        assert key_fingerprint(fed.home(name).key.public) not in (printed := replace(name).out)
        assert key_fingerprint(fed.home(name).key.public) in printed
    with pytest.raises(InputError, match="belongs to no member"):
        stale.statuses()

    fed.sam = fed.runs()
    assert (fed.pull(before) / "model").exists()
    fed.start("south")
    fed.wait(fed.submit(rounds=1, aggregation={"secure": True}))
    pins = read_policy(north.home).pins
    for name in ("sam", "south"):
        assert pins[name].fingerprint == key_fingerprint(fed.home(name).key.public)
    assert (pins["sam"].confirmed, pins["south"].confirmed) == (False, True)


def test_an_interrupted_replacement_is_finished_and_cancels_the_old_keys_runs(fed, monkeypatch):
    fed.owner("north")
    run = fed.submit()
    new = SigningKey.create(fed.home("sam").path / "member.key.next")
    with monkeypatch.context() as patch:
        patch.setattr(MemberHome, "adopt_key", lambda *_: Path("/").read_bytes())
        with pytest.raises(InputError, match="Cannot write"):
            key_replacement.replace_key(fed.home("sam"))
    assert key_replacement.replace_key(fed.home("sam"))
    assert fed.home("sam").key.public == new.public
    assert fed.runs().status(run).detail == "The key that signed it was replaced."


def test_only_the_present_key_can_name_its_successor(fed, tmp_path):
    identity, sam, eve = fed.store.address.identity, fed.join("sam").key, fed.join("eve").key
    new, newer = (SigningKey.create(tmp_path / name) for name in ("new", "newer"))
    true = KeyChange.sign(identity, "sam", sam, new)
    forged = KeyChange.sign(identity, "sam", eve, new).model_copy(update={"old": sam.public})
    wrong = [
        forged,
        KeyChange.sign("another coordinator", "sam", sam, new),
        KeyChange.sign(identity, "sam", eve, new),
    ]

    def send(change):
        return http(fed).post("/key-changes", json=change.model_dump())

    assert [send(change).status_code for change in wrong] == [403, 403, 422]
    pinned = key_fingerprint(sam.public)
    assert latest_fingerprint(pinned, "sam", wrong, identity) == pinned
    assert "a member's" in send(KeyChange.sign(identity, "sam", sam, eve)).text
    assert send(true).status_code == 200
    assert "a member's" in send(KeyChange.sign(identity, "sam", new, sam)).text
    fed.revoke("sam")
    assert "was revoked" in send(KeyChange.sign(identity, "sam", new, newer)).text


def test_a_new_holder_of_a_submitters_name_inherits_nothing(fed, cli):
    north = fed.site("north")
    fed.wait(run := fed.submit(rounds=1))
    home = new_holder(fed, "sam", "submitter")
    fed.restart()  # after which the site publishes its permissions again
    SiteOwner(north.home).policy_sync.sync()
    sam = fed.runs("new sam")
    assert sam.statuses() == []
    assert not any(dict(sam.offers()[0].permissions).values())
    with pytest.raises(InputError, match="There is no run"):
        sam.pull(run, fed.folder / "stolen")
    with pytest.raises(InputError, match="may not train"):
        sam.submit(fed.recipe())

    allow = "site", "allow", "sam", "--standing", "--home", north.home.path
    assert "has a new holder" in cli(*allow).err
    assert "has a new holder" in cli(*allow, "--key", "0" * 32).err
    assert sam.statuses() == []
    assert cli(*allow, "--key", key_fingerprint(home.key.public)).err == ""
    assert (fed.pull(run, "new sam") / "model").exists()
    assert "submitter or an administrator" in cli("delete", run, "--home", home.path).err
    with pytest.raises(InputError, match="Only sam may"):
        submit_more_rounds(sam, run, 2)
    fed.sam = sam
    fed.wait(fed.submit(rounds=1))


@pytest.mark.slow
def test_a_new_holder_of_a_sites_name_has_no_say_over_its_runs(fed, cli):
    fed.join("eve", "submitter")
    fed.site("north").allow("eve", None, USUAL, False, None)
    fed.site("south").allow("*", None, ["download"], False, None)
    fed.wait(done := fed.submit(rounds=1))
    fed.owner("west", standing=False)
    needs_it, can_do_without = fed.submit(), fed.submit(federation={"quorum": 2})
    fed.store.runs.move(needs_it, "failed", "a test", ("waiting",))
    home = new_holder(fed, "north", "owner")
    assert "the name has a new holder" in fed.status(needs_it).detail
    assert [offer.site for offer in fed.sam.offers()] == ["south", "west"]

    north, file = SiteOwner(home), write_csv(fed.folder / "other.csv", patients("west"))
    north.add(read_datasets(home, {"train": [f"clinic={file}"]}, {}, None), {}, {})
    north.allow("*", None, USUAL, True, None)
    assert north.policy_sync.assignments() == []
    http(fed, "new north").put(f"/runs/{can_do_without}/verdict", json={"state": "approved"})
    assert not fed.store.runs.approves("north", can_do_without)
    with pytest.raises(InputError, match="neither this run's model nor its metrics"):
        fed.pull(done, "new north")
    with pytest.raises(InputError, match="north is missing"):
        submit_more_rounds(fed.sam, done, 2)

    assert (fed.pull(done, "eve") / "model").exists()  # as the former owner allowed
    new_holder(fed, "eve", "submitter")
    assert "Ask north" in cli("pull", done, "--home", fed.home("new eve").path).err
    assert json.loads((fed.pull(done) / "summary.json").read_text())["metrics"]
