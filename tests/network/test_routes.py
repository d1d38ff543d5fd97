"""Every route against every caller, and what stands in front of the routes."""

import json
import logging
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.clinics import patients
from support.federation import until
from support.raw_clients import HandSite, http, label, order

from potluck.core.errors import InputError
from potluck.network.coordinator import auth
from potluck.network.coordinator.routes import runs as run_routes
from potluck.network.coordinator.routes import work as work_routes
from potluck.network.identity import Invitation, SigningKey
from potluck.network.orders import Bundle
from potluck.network.protocol import API_PREFIX

# north takes part in sam's runs. south and eve are an owner and a submitter who have no part in
# them, ada is an administrator, and gone took part until it was revoked.
CALLERS = (None, "gone", "eve", "south", "ada", "sam", "north")
EXPECTED = {
    #                                   nobody gone  eve south ada  sam north
    "GET /hello":                         (200, 200, 200, 200, 200, 200, 200),
    "POST /members":                      (401, 403, 403, 403, 403, 403, 403),
    "POST /sessions":                     (401, 403, 403, 403, 403, 403, 403),
    "POST /links":                        (401, 403, 200, 200, 200, 200, 200),
    "GET /members":                       (401, 403, 200, 200, 200, 200, 200),
    "POST /invitations":                  (401, 403, 403, 403, 200, 403, 403),
    "DELETE /members/{name}":             (401, 403, 403, 403, 200, 403, 403),
    "GET /audit":                         (401, 403, 403, 403, 200, 403, 403),
    "GET /datasets":                      (401, 403, 200, 200, 200, 200, 200),
    "POST /datasets":                     (401, 403, 403, 200, 403, 403, 200),
    "DELETE /datasets/{name}":            (401, 403, 403, 200, 403, 403, 200),
    "POST /runs":                         (401, 403, 403, 403, 403, 200, 403),
    "GET /runs":                          (401, 403, 200, 200, 200, 200, 200),
    "GET /runs/{run}":                    (401, 403, 404, 404, 200, 200, 200),
    "GET /runs/{run}/order":              (401, 403, 404, 404, 200, 200, 200),
    "PUT /runs/{run}/verdict":            (401, 403, 403, 404, 403, 403, 200),
    "PUT /runs/{run}/code/{digest}":      (401, 403, 403, 403, 200, 403, 403),
    "POST /runs/{run}/resume":            (401, 403, 404, 404, 200, 200, 403),
    "POST /runs/{run}/cancel":            (401, 403, 404, 404, 200, 200, 403),
    "GET /runs/{run}/files":              (401, 403, 404, 404, 403, 200, 200),
    "GET /runs/{run}/files/{name}":       (401, 403, 404, 404, 403, 200, 404),
    "POST /heartbeat":                    (401, 403, 403, 200, 403, 403, 200),
    "GET /work":                          (401, 403, 403, 200, 403, 403, 200),
    "GET /jobs/{job}/blobs/{digest}":     (401, 403, 403, 410, 403, 403, 200),
    "POST /jobs/{job}/progress":          (401, 403, 403, 200, 403, 403, 200),
    "GET /jobs/{job}/reply":              (401, 403, 403, 410, 403, 403, 200),
    "PUT /jobs/{job}/reply":              (401, 403, 403, 410, 403, 403, 422),
    "PUT /jobs/{job}/failure":            (401, 403, 403, 410, 403, 403, 200),
    "GET /members/{name}/key-changes":    (401, 403, 200, 200, 200, 200, 200),
    "POST /key-changes":                  (403, 403, 403, 403, 403, 403, 403),
    "DELETE /runs/{run}":                 (401, 403, 404, 404, 200, 404, 404),
}  # fmt: skip


def test_the_table_has_every_route(fed):
    paths = http(fed).get("/openapi.json").json()["paths"]
    routes = {f"{verb.upper()} {p.removeprefix(API_PREFIX)}" for p in paths for verb in paths[p]}
    assert routes == EXPECTED.keys()


def test_every_route_against_every_caller(fed):
    north = HandSite(fed, "north")
    fed.site("gone", rows=patients("west"))
    done = fed.submit(rounds=1)
    north.work_to_the_end(done)
    fed.wait(done)
    fed.submit(federation={"sites": ["north"]})
    job = north.work_until()
    bundle = Bundle(files={"net.py": "Net = None"}, requirements=[])
    waiting = order(fed, bundle=bundle, edit={"model": {"name": "net.py:Net", "hidden": None}})
    for name, role in (("eve", "submitter"), ("south", "owner"), ("ada", "administrator")):
        fed.join(name, role)
    clients = {name: http(fed, name) for name in CALLERS}
    fed.revoke("gone")

    bodies = {
        "POST /members": {"key": "k" * 43},
        "POST /key-changes": {"name": "north", "old": "j" * 43, "new": "k" * 43}
        | {"old_signature": "", "new_signature": ""},
        "POST /invitations": {"name": "guest"},
        "POST /datasets": {"name": "guest", "parts": {"train": {}}},
        "POST /runs": waiting.model_dump(),
        "PUT /runs/{run}/verdict": {"state": "pending"},
        "POST /heartbeat": {"activity": "idle"},
        "POST /jobs/{job}/progress": {"run": job.run, "round": 1, "number": 1},
        "PUT /jobs/{job}/failure": {"reason": "No."},
    }
    answers = {}
    for route in EXPECTED:
        method, path = route.split()
        path = path.format(
            run=done if "files" in path else waiting.id,
            name="model/model.safetensors" if "files" in path else "guest",
            job=job.id,
            digest=bundle.digest if "code" in path else job.arguments[0].digest,
        )
        sent = {"params": label(b""), "json": bodies.get(route)}
        answers[route] = tuple(
            c.request(method, path, **sent).status_code for c in clients.values()
        )
    assert answers == EXPECTED
    assert clients["eve"].get("/runs").json() == clients["south"].get("/runs").json() == []


def test_an_invitation_serves_once(fed):
    text = fed.invite("north")
    wrapped = "\n".join(text[at : at + 60] for at in range(0, len(text), 60))
    fed.home("north").join(Invitation.parse(f"'{wrapped}'"), None)
    fed.home("north").join(Invitation.parse(text), None)  # as after an answer that was lost
    with pytest.raises(InputError, match="already been used"):
        fed.home("thief").join(Invitation.parse(text), None)
    assert [member.key for member in fed.store.members.all()] == [fed.home("north").key.public]


def test_an_invitation_that_is_no_longer_good_says_why(fed):
    expired, replaced = fed.invite("a", hours=1e-9), fed.invite("b")
    fed.invite("b")
    withdrawn, whole = fed.invite("c"), fed.invite("d")
    fed.revoke("c")
    swapped = whole[:100] + whole[100:].swapcase()
    for text, reason in [
        (expired, "has expired"),
        (replaced, "withdrawn or replaced"),
        (withdrawn, "withdrawn or replaced"),
        *((cut, "cut short or garbled") for cut in (whole[:-3], whole[:9], swapped, whole + "é")),
    ]:
        with pytest.raises(InputError, match=reason):
            fed.home("north").join(Invitation.parse(text), None)
    assert fed.store.members.all() == []


def test_a_revoked_name_can_be_invited_again_but_its_old_key_stays_out(fed):
    old = fed.runs("north", "owner")
    old.offers()
    fed.revoke("north")
    invitation = Invitation.parse(fed.invite("north"))
    with pytest.raises(InputError, match="another --home"):
        fed.home("north").join(invitation, None)
    fed.home("anew").join(invitation, None)
    assert fed.runs("anew").offers() == []
    with pytest.raises(InputError, match="belongs to no member"):
        old.offers()


def test_only_a_fresh_proof_of_a_members_own_key_signs_in(fed, monkeypatch):
    key, stranger, client = fed.join("north").key, SigningKey.create(fed.folder / "key"), http(fed)
    identity = fed.store.address.identity

    def sign_in(claimed=key, signer=key, purpose="session", at=identity, challenge=None):
        challenge = challenge or client.get("/hello").json()["challenge"]
        proof = f"Key {claimed.public} {challenge} {signer.sign(purpose, f'{at} {challenge}')}"
        return client.post("/sessions", headers={"Authorization": proof})

    token = sign_in().json()["token"]
    assert sign_in(stranger, stranger).status_code == 403
    for wrong in ({"signer": stranger}, {"purpose": "order"}, {"at": "x"}, {"challenge": token}):
        assert sign_in(**wrong).status_code == 401
    monkeypatch.setattr(auth, "SESSION_SECONDS", -1)
    old = sign_in().json()["token"]
    monkeypatch.setattr(auth, "CHALLENGE_SECONDS", -1)
    assert sign_in().status_code == 401
    another = token.replace(key.public, fed.join("ada", "administrator").key.public)
    for bearer, status in ((token, 200), (old, 401), (another, 401), ("é..", 401)):
        headers = {"Authorization": f"Bearer {bearer}".encode()}
        assert client.get("/members", headers=headers).status_code == status


def test_identity_comes_from_the_credential_and_not_from_a_field(fed):
    fed.owner("north")
    fed.join("south")
    http(fed, "south").post("/datasets", json={"name": "x", "site": "north", "parts": {"test": {}}})
    assert {(o.name, o.site) for o in fed.sam.offers()} == {("clinic", "north"), ("x", "south")}
    for signed in (order(fed, signer="eve"), order(fed, coordinator="another")):
        for name in ("sam", "eve"):
            assert http(fed, name).post("/runs", json=signed.model_dump()).status_code == 403


def test_a_body_is_parsed_only_for_those_who_may_send_it(fed):
    fed.join("north")
    broken = {"content": b"{broken", "headers": {"Content-Type": "application/json"}}
    statuses = [
        http(fed, n).post("/datasets", **broken).status_code for n in (None, fed.sam.name, "north")
    ]
    assert statuses == [401, 403, 422]


def test_bodies_that_make_no_sense_are_refused_briefly(fed):
    fed.owner("north")
    client, signed = http(fed, fed.sam.name), order(fed).model_dump()
    lone = Bundle.model_construct(files={"net.py": "\ud800"}, requirements=[])
    odd_recipes = [
        {"rounds": "many"},
        {"rounds": float("nan")},
        {"model": {"name": [5]}},
        {"model": []},
        {"task": {"kind": ["chat"]}},
        {"federation": {"quorum": 2}},
        {"data": 1},
    ]
    bodies = [
        *(b"", b"[" * 100_000, b"\xff\xfe", json.dumps("x" * 100_000).encode()),
        json.dumps(signed | {"text": "\ud800"}),
        json.dumps(signed | {"bundle": {"files": {"../up.py": ""}, "requirements": []}}),
        json.dumps(order(fed, code=lone.digest).model_dump() | {"bundle": vars(lone)}),
        *(order(fed, edit=edit).model_dump_json() for edit in odd_recipes),
        *(order(fed, sites=sites).model_dump_json() for sites in ([], ["../up"], ["nowhere"])),
    ]
    for body in bodies:
        answer = client.post("/runs", content=body, headers={"Content-Type": "application/json"})
        assert answer.status_code in (400, 422), body[:1000]
        assert len(answer.json()["detail"]) < 300
    assert fed.store.runs.all() == []


def test_a_body_over_the_limit_is_refused_whether_or_not_it_states_its_length(fed):
    fed.join("north")
    client, body = http(fed, "north"), json.dumps({"activity": " " * 10_000}).encode()
    for content in (body, iter([body[:5000], body[5000:]])):
        answer = client.post("/heartbeat", content=content)
        assert (answer.status_code, "8,192 bytes" in answer.text) == (413, True)


def test_a_caller_who_asks_too_often_is_slowed_and_nobody_else_is(fed, monkeypatch):
    monkeypatch.setattr(auth, "ANONYMOUS_RATE", (0.001, 6.5))
    monkeypatch.setattr(auth, "MEMBER_RATE", (0.001, 2.5))
    fed.join("north")
    fed.join("south")
    fed.restart()
    north, south, stranger = http(fed, "north"), http(fed, "south"), http(fed)
    assert [stranger.get("/hello").status_code for _ in range(3)] == [200, 200, 429]
    assert [north.get("/runs").status_code for _ in range(3)] == [200, 200, 429]
    assert south.get("/runs").status_code == 200


def test_one_member_cannot_fill_the_store_with_runs_or_datasets(fed, monkeypatch):
    monkeypatch.setattr(run_routes, "MAX_UNFINISHED_RUNS", 1)
    monkeypatch.setattr(run_routes, "MAX_DATASETS", 1)
    fed.owner("north", standing=False)
    first = fed.submit()
    with pytest.raises(InputError, match="Cancel some first"):
        fed.submit()
    fed.sam.cancel(first)
    fed.submit()
    more = http(fed, "north").post("/datasets", json={"name": "x", "parts": {"test": {}}})
    assert "at most 1 datasets" in more.text


def test_revoking_ends_a_request_that_is_waiting_for_work(fed, monkeypatch):
    fed.join("north")
    fed.restart()
    client, exchange = http(fed, "north"), fed.service.scheduler.jobs
    monkeypatch.setattr(work_routes, "POLL_SECONDS", 10**6)
    with ThreadPoolExecutor() as pool:
        polling = pool.submit(client.get, "/work", params={"cursor": exchange.cursor("north")})
        until(lambda: exchange._wakers.get("north"))
        fed.store.members.revoke("north", "an operator in another process")
        assert polling.result().json() == {"detail": "north was revoked."}


def test_revoking_ends_a_sites_process_and_the_runs_that_need_it(fed):
    fed.site("north")
    fed.site("south")
    both = fed.submit(rounds=100_000)
    either = fed.submit(rounds=100_000, federation={"quorum": 1})
    until(lambda: fed.status(both).rounds_done and fed.status(either).rounds_done)
    fed.revoke("south")
    assert "'south' failed" in fed.wait(both, "failed").detail
    assert str(until(lambda: fed.ends.get("south"))) == "south was revoked."
    reached = fed.status(either).rounds_done
    until(lambda: fed.status(either).rounds_done > reached + 2)
    assert fed.doing(either, "south") == "was revoked"
    fed.revoke("sam")
    until(lambda: fed.store.runs.get(either).state == "cancelled")


def test_secrets_are_private_and_are_neither_stored_by_the_coordinator_nor_logged(
    federate, tmp_path, caplog
):
    caplog.set_level(logging.DEBUG)
    for existing in ("store", "north"):
        (tmp_path / "federation-0" / existing).mkdir(mode=0o755, parents=True)
    fed = federate()
    invitation = Invitation.parse(fed.invite("north"))
    fed.home("north").join(invitation, None)
    fed.site("north")
    fed.wait(fed.submit(rounds=1))
    modes = {"store": 0o700, "north": 0o700}
    modes |= dict.fromkeys(["store/ca.key", "store/tls.key", "store/store.sqlite"], 0o600)
    modes |= {"north/member.key": 0o600}
    assert {name: stat.S_IMODE((fed.folder / name).stat().st_mode) for name in modes} == modes
    with sqlite3.connect(fed.store.path / "store.sqlite") as database:
        written = "\n".join([*database.iterdump(), caplog.text, repr(invitation)])
    assert "is running" in written
    for secret in (invitation.secret, fed.sam.connection.session(), "PRIVATE KEY"):
        assert secret not in written
