"""Light sites: coroutines that make a real site's requests over TLS, but train nothing.

Thousands fit in one process. Each has its own key, its own loopback address and two connections.
"""

import asyncio
import hashlib
import json
import ssl
from collections import Counter

import torch

import potluck
from potluck.core import messages
from potluck.network.coordinator.store.members import OPERATOR
from potluck.network.identity import SigningKey
from potluck.network.protocol import API_PREFIX, ENDED_STATES, Invite

DATASET = {
    "name": "data",
    "parts": {"train": {"x": "number"}},
    "permissions": {"train": ["*"], "download": ["*"], "metrics": ["*"]},
}
ENROLLING_AT_ONCE = 10
VALUES = 1000
"""The size of the model for which light sites send a change."""


class LightSites:
    """A number of light sites that have been invited to one deployment."""

    def __init__(self, deployment, count, prefix="site", has_heartbeats=True):
        self.port, self.identity = deployment.port, deployment.store.address.identity
        self.context = ssl.create_default_context(cafile=deployment.store.path / "ca.crt")
        counts = {"train_rows": 1, "validation_rows": 0, "test_rows": 0, "dropped_rows": 0}
        delta = potluck.Weights({"0": torch.ones(VALUES)})
        self.replies = {
            "census.count": encode_reply(deployment.folder, counts=counts),
            "strategy.train": encode_reply(deployment.folder, delta=delta),
        }
        self.has_heartbeats = has_heartbeats
        self.enrolling = asyncio.Semaphore(ENROLLING_AT_ONCE)
        self.events = Counter()
        """How many sites have "enrolled" and "approved", and how many heartbeats they sent."""
        self.sites = [LightSite(self, deployment, prefix, number) for number in range(count)]

    async def work(self):
        """Have all sites enrol, and work until a run has ended."""
        await asyncio.gather(*(site.work() for site in self.sites))


class LightSite:
    def __init__(self, crowd, deployment, prefix, number):
        self.crowd, self.name = crowd, f"{prefix}-{number}"
        self.address = f"127.1.{number // 250}.{number % 250 + 1}"
        self.key = SigningKey.create(deployment.folder / f"{self.name}.key")
        self.secret = deployment.store.members.invite(Invite(name=self.name), OPERATOR)
        self.credential = ""

    async def work(self):
        async with self.crowd.enrolling:
            self.link = await self.connect()
            await self.enrol()
        heartbeats = asyncio.create_task(self.send_heartbeats())
        cursor = ""
        while True:
            work = await self.ask("GET", f"/work?cursor={cursor}")
            cursor = work["cursor"]
            for run in work["runs"] or []:
                if run["state"] in ENDED_STATES:
                    heartbeats.cancel()
                    self.link[1].close()
                    return
                if run["verdict"]["state"] == "pending":
                    await self.ask("GET", f"/runs/{run['run']}/order")
                    await self.ask("PUT", f"/runs/{run['run']}/verdict", {"state": "approved"})
                    self.crowd.events["approved"] += 1
            if job := work["job"]:  # its arguments are small enough to come with it
                reply = self.crowd.replies[job["step"]]
                query = f"digest={hashlib.sha256(reply).hexdigest()}&size={len(reply)}"
                await self.ask("PUT", f"/jobs/{job['id']}/reply?{query}", reply)

    async def enrol(self):
        await self.ask("GET", "/hello")
        self.credential = f"Invitation {self.secret}"
        await self.ask("POST", "/members", {"key": self.key.public})
        challenge = (await self.ask("GET", "/hello"))["challenge"]
        signature = self.key.sign("session", f"{self.crowd.identity} {challenge}")
        self.credential = f"Key {self.key.public} {challenge} {signature}"
        self.credential = f"Bearer {(await self.ask('POST', '/sessions'))['token']}"
        await self.ask("POST", "/datasets", DATASET)
        await self.ask("GET", f"/datasets?site={self.name}")
        self.crowd.events["enrolled"] += 1

    async def send_heartbeats(self):
        if not self.crowd.has_heartbeats:
            return
        link = await self.connect()
        try:
            while True:
                pace = await self.ask("POST", "/heartbeat", {"activity": "idle"}, link)
                self.crowd.events["heartbeats"] += 1
                await asyncio.sleep(pace["again"])
        finally:
            link[1].close()

    async def connect(self):
        return await asyncio.open_connection(
            "127.0.0.1", self.crowd.port, ssl=self.crowd.context, local_addr=(self.address, 0)
        )

    async def ask(self, method, path, body=b"", link=None):
        reader, writer = link or self.link
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = (
            f"{method} {API_PREFIX}{path} HTTP/1.1\r\nHost: localhost\r\n"
            f"Authorization: {self.credential}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(content)}\r\n\r\n"
        )
        writer.write(head.encode() + content)
        headers = await reader.readuntil(b"\r\n\r\n")
        answer = await reader.readexactly(int(headers.split(b"content-length: ")[1].split()[0]))
        if not headers.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"{method} {path}: {headers.splitlines()[0]} {answer}")
        return json.loads(answer)


def encode_reply(folder, **fields):
    note = {"weight": 1.0, "saved": False, "examples": 0, "loss": 0.0}
    messages.save({"note": note, "fields": fields, "fingerprint": "0" * 64}, folder / "reply")
    return (folder / "reply").read_bytes()
