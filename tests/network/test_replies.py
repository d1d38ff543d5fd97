"""Replies that are wrong, repeated, late or cut off."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import httpx
import pytest
import torch
from support.federation import until
from support.raw_clients import HandSite, label
from support.runs import model_bytes, records, summary

from potluck.core import messages
from potluck.core.weights import Weights
from potluck.engine.recipes.settings import FederationSettings
from potluck.network import transfer
from potluck.network.connection import CoordinatorUnreachable
from potluck.network.protocol import Blob


def altered(reply, **parts):
    """A copy of a reply, with changes to its note or fields."""
    return messages.copy({**reply, **{name: reply[name] | new for name, new in parts.items()}})


def with_outline(body, change):
    """A message's bytes, with the text of its outline changed."""
    end = 8 + int.from_bytes(body[:8], "little")
    header = json.loads(body[8:end])
    header["__metadata__"]["outline"] = change(header["__metadata__"]["outline"])
    raw = json.dumps(header).encode()
    return len(raw).to_bytes(8, "little") + raw + body[end:]


def test_a_bad_reply_is_refused_with_its_reason_and_leaves_no_trace_in_the_model(fed):
    north = HandSite(fed, "north")
    clean = fed.submit(rounds=1)
    north.work_to_the_end(clean)
    run = fed.submit(rounds=1)
    job = north.work_until()
    good = north.answer(job)
    body, delta = north.encode(good), good["fields"]["delta"]
    first = next(iter(delta))

    def with_tensor(tensor, name=first):
        return altered(good, fields={"delta": Weights({**delta, name: tensor})})

    for reply, reason in [
        (b"", "well-formed"),
        (b"\x80\x04pickled" * 9, "not a safetensors file"),
        (body[:-4], "well-formed"),
        (body + b"more", "well-formed"),
        (with_outline(body, lambda text: text[:-1]), "well-formed"),
        (with_outline(body, lambda text: "[" * 50 + "]" * 50), "nests"),
        (with_outline(body, lambda text: "[" * 100_000), "well-formed"),
        (with_outline(body, lambda text: "7"), "is wrong"),
        (with_outline(body, lambda text: text.replace(f'"{first}": 0', '"x": 99')), "well-formed"),
        (with_tensor(delta[first][1:]), "names and shapes"),
        (with_tensor(delta[first].long()), "names and shapes"),
        (with_tensor(torch.zeros(1), "../../ca.key"), "names and shapes"),
        (with_tensor(delta[first] * torch.nan), "not finite"),
        (with_tensor(delta[first] - torch.inf), "not finite"),
        (with_tensor(delta[first].double() + 1e100), "not finite"),
        (with_tensor(delta[first].to(torch.float8_e5m2)), "odd type"),
        (altered(good, fields={"more": 1}), "fields should be: delta"),
        (altered(good, fields={"delta": "text"}), "cannot be summed"),
        (altered(good, note={"weight": 1e6}), "above the site's 48"),
        (altered(good, note={"weight": -1.0}), "note.weight"),
        (altered(good, note={"examples": 10**15}), "note.examples"),
        (altered(good, note={"examples": 10**400}), "not finite"),
        (altered(good, note={"loss": float("nan")}), "not finite"),
    ]:
        answer = north.send(job, reply)
        assert (answer.status_code, reason in answer.text) == (422, True), (reason, answer.text)
        assert reason in fed.doing(run, "north")
    for stated, status, reason in [
        ({"size": 10**10}, 413, "over this job's limit"),
        ({"size": 10}, 413, "longer than the stated"),
        ({"digest": "0" * 64}, 409, "checksum"),
        ({"digest": "../up"}, 422, "digest"),
        ({"offset": 5}, 409, "stands at byte 0"),
    ]:
        answer = north.send(job, body, **stated)
        assert (answer.status_code, reason in answer.text) == (status, True), answer.text
    north.work_to_the_end(run)
    fed.wait(run)
    assert model_bytes(fed.pull(run)) == model_bytes(fed.pull(clean))


def test_a_measurement_that_would_break_the_pooled_metrics_is_refused(fed):
    north = HandSite(fed, "north")
    fed.submit()
    job = north.work_until("evaluation.measure")
    good = north.answer(job)
    for fields, reason in [
        ({"tally": {}}, "its tally"),
        ({"tally": 1.0}, "its tally"),
        ({"metrics": {}}, "its metrics"),
        ({"metrics": {"loss": "low"}}, "'loss' is wrong"),
        ({"own": {"loss": {"sum": 1.0, "rows": 1, "wholes": 0}}}, "its metrics"),
    ]:
        assert reason in north.send(job, altered(good, fields=fields)).text
    assert north.send(job, good).is_success


def test_absurd_counts_of_rows_are_refused(fed):
    north = HandSite(fed, "north")
    fed.submit()
    job = north.work_until("census.count")
    good = north.answer(job)
    for rows in (10**10, -1, 1.5, "many", None):
        counts = good["fields"]["counts"] | {"train_rows": rows}
        assert "train_rows" in north.send(job, altered(good, fields={"counts": counts})).text


def agree_by_hand(sites, step, **fields):
    """The sites answer truly up to a step, and send these fields for it."""
    for site in sites:
        site.owner.policy_sync.sync()
    while True:
        jobs = [until(site.job) for site in sites]
        for site, job in zip(sites, jobs, strict=True):
            changes = fields if job.step == step else {}
            site.send(job, altered(site.answer(job), fields=changes)).raise_for_status()
        if jobs[0].step == step:
            return


@pytest.mark.parametrize("names", [["north"], ["north", "west"]])
def test_senseless_replies_before_training_leave_out_their_sites_alone(fed, names):
    senseless = [HandSite(fed, name) for name in names]
    fed.site("south")
    run = fed.submit(rounds=1, federation={"quorum": 1})
    agree_by_hand(senseless, "task.survey", header=5)
    fed.wait(run)
    assert list(summary(fed.pull(run))["sites"]) == ["south"]

    run = fed.submit()
    agree_by_hand(senseless, "task.survey", header=5)
    detail = fed.wait(run, "failed").detail
    assert ("'north' failed" in detail, "makes no sense" in detail) == (True, True)


@pytest.mark.parametrize(
    "delta",
    [Weights({"x": torch.zeros(1)}), Weights({}), 1.0],
    ids=["refused", "empty", "number"],
)
def test_under_a_quorum_a_round_goes_on_without_a_bad_reply(fed, delta):
    north = HandSite(fed, "north")
    fed.site("south")
    run = fed.submit(rounds=1, federation={"quorum": 1})
    job = north.work_until()
    north.send(job, altered(north.answer(job), fields={"delta": delta}))
    until(lambda: "evaluation" in getattr(north.job(), "step", ""))
    assert [site.rounds_missed for site in fed.status(run).sites] == [1, 0]
    north.work_to_the_end(run)
    fed.wait(run)
    assert {line["site"] for line in records(fed.pull(run), split="train")} == {None, "south"}


def test_only_the_first_reply_counts_and_none_once_the_round_has_gone_on(fed):
    north, south = HandSite(fed, "north"), HandSite(fed, "south")
    run = fed.submit(rounds=1, evaluate={"rounds": [1]})
    south.owner.policy_sync.sync()
    while True:
        job, other = until(north.job), until(south.job)
        reply = north.answer(job)
        assert north.send(job, reply).json()["complete"]
        if job.step == "strategy.train":
            break
        south.send(other, south.answer(other))
    again = altered(reply, note={"loss": 1e6})
    assert north.send(job, again).json()["complete"]
    assert fed.doing(run, "north") == "has replied"
    assert fed.status(run).rounds_done == 0
    south.send(other, south.answer(other))
    until(north.job)
    assert north.send(job, again).status_code == 410
    fed.start("south")
    north.work_to_the_end(run)
    fed.wait(run)
    (line,) = records(fed.pull(run), split="train", site="north")
    assert line["value"] == pytest.approx(reply["note"]["loss"] / reply["note"]["examples"])


def test_a_site_that_is_too_slow_misses_the_round_and_takes_part_in_a_later_one(fed):
    north = HandSite(fed, "north")
    fed.site("south")
    settings = {"quorum": 1, "deadline": 1000}
    run = fed.submit(rounds=2, evaluate={"rounds": [2]}, federation=settings)
    job = north.work_until()
    reply = north.answer(job)
    until(lambda: fed.doing(run, "south") == "has replied")
    assert fed.doing(run, "north") == "working on round 1: thinking"
    with passing(1000):
        until(lambda: fed.status(run).rounds_done)
    assert north.send(job, reply).status_code == 410
    north.work_to_the_end(run)
    fed.wait(run)
    lines = records(fed.pull(run), split="train", site="north")
    assert [line["round"] for line in lines] == [2]


@contextmanager
def passing(seconds):
    """Let that much more time pass for the first call that is short of a reply."""
    is_over, spent = FederationSettings.is_over, []

    def later(settings, expected, waited):
        spent.append(True)
        return is_over(settings, expected, waited + seconds * (len(spent) == 1))

    with mock.patch.object(FederationSettings, "is_over", later):
        yield


def test_an_upload_and_a_download_go_on_from_where_they_broke_off(fed, tmp_path):
    north = HandSite(fed, "north")
    fed.submit()
    job, connection = north.work_until(), north.owner.policy_sync.connection
    (blob,), path = job.arguments, tmp_path / "arguments"
    route = f"/jobs/{job.id}/blobs/{blob.digest}"
    whole = north.http.get(route).content
    path.write_bytes(b"?" * 100)  # so that it shows whether these are fetched again
    with pytest.raises(CoordinatorUnreachable, match="checksum"):
        transfer.download(connection, route, blob, path)
    path.write_bytes(whole[:100])
    transfer.download(connection, route, blob, path)
    assert path.read_bytes() == whole

    body, route = north.encode(north.answer(job)), f"/jobs/{job.id}/reply"
    assert "cut short, at 100" in north.send(job, body[:100], **label(body)).text
    path.write_bytes(b"?" * 100 + body[100:])
    transfer.upload(connection, route, Blob(**label(body)), path)
    assert until(north.job).round == 2


def test_a_download_starts_again_if_a_proxy_ignores_its_range(tmp_path):
    whole, path = random.Random(0).randbytes(1000), tmp_path / "arguments"

    @contextmanager
    def send_it_all(method, route, **options):
        yield httpx.Response(200, content=iter([whole]))

    path.write_bytes(whole[:100])
    transfer.download(SimpleNamespace(stream=send_it_all), "/", Blob(**label(whole)), path)
    assert path.read_bytes() == whole


def test_a_large_reply_outlasts_a_broken_upload_and_a_stalled_one(fed, tmp_path):
    north, piece = HandSite(fed, "north"), transfer.CHUNK_BYTES
    fed.submit(model={"hidden": [1000, 1000]})
    job, connection = north.work_until(), north.owner.policy_sync.connection
    (blob,), path = job.arguments, tmp_path / "file"
    blob_route, route = f"/jobs/{job.id}/blobs/{blob.digest}", f"/jobs/{job.id}/reply"
    transfer.download(connection, blob_route, blob, path)
    assert path.read_bytes() == north.http.get(blob_route).content
    body, may_go_on = north.encode(north.answer(job)), threading.Event()

    def offset():
        return north.http.get(route, params=label(body)).json()["offset"]

    def send(start, *parts):
        chunks = (part() if callable(part) else part for part in parts)
        return north.http.put(route, params=label(body) | {"offset": start}, content=chunks)

    def break_off():
        until(offset)
        raise ConnectionAbortedError

    def stall():
        may_go_on.wait()
        return b"?" * piece

    with pytest.raises(ConnectionAbortedError):
        send(0, body[: piece * 3 // 2], break_off)
    until(lambda: offset() == piece * 3 // 2)
    with ThreadPoolExecutor() as threads:
        try:
            stalled = threads.submit(send, offset(), body[offset() :][:piece], stall)
            until(lambda: offset() == piece * 5 // 2)
            assert "cut short" in send(offset(), body[offset() :][:100]).text
        finally:
            may_go_on.set()
        assert "taken over" in stalled.result().text
    assert offset() == piece * 5 // 2 + 100
    path.write_bytes(body)
    transfer.upload(connection, route, Blob(**label(body)), path)
    assert until(north.job).id != job.id
