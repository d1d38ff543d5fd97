"""A coordinator and sites as real processes, which can be killed and started again."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import potluck
from potluck.cli.main import main
from potluck.network.coordinator.store import CoordinatorStore
from potluck.network.coordinator.store.members import OPERATOR
from potluck.network.home import MemberHome
from potluck.network.identity import Invitation
from potluck.network.protocol import RIGHTS, Invite
from potluck.network.site.owner import SiteOwner, read_datasets

PATIENCE_SECONDS = 600
_PRELOADED = [
    "potluck.cli.main",
    "potluck.network.coordinator.app",
    "potluck.network.site.agent",
    "torch._dynamo",  # which an optimiser's first step imports
]


def wait_until(condition, pause=0.005):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return result


class Deployment(contextlib.AbstractContextManager):
    """Members reach the coordinator at `url` if one is given, and otherwise directly."""

    def __init__(self, folder, url=None):
        self.folder = folder
        self.store = CoordinatorStore(folder / "store", create=True)
        self.processes = {}
        self._commands = {}
        self._url = url

    def __enter__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        url = self._url or f"https://127.0.0.1:{self.port}"
        self._launch(
            "coordinator", "serve", "--store", self.store.path, "--port", self.port, "--url", url
        )
        return self

    def __exit__(self, *exception):
        for name in self.processes:
            self.kill(name)

    def enrol(self, name, role="owner"):
        wait_until(self._is_serving, 0.05)
        home = MemberHome(self.folder / name)
        invitation = self.store.invite(Invite(name=name, role=role), OPERATOR)
        home.join(Invitation.parse(invitation), None)
        return home

    def submitter(self):
        return potluck.Client(self.enrol("ada", "submitter").path)

    def add_site(self, name, source, launcher=(sys.executable,)):
        """A running site whose dataset "data" is open to the submitter."""
        owner = SiteOwner(self.enrol(name))
        owner.add(read_datasets(owner.home, {"train": [f"data={source}"]}, {}, None), {}, {})
        owner.allow("ada", "data", RIGHTS, standing=True, key=None)
        arguments = "site", "start", "--home", owner.home.path, "--threads", 1
        self._launch(name, *arguments, launcher=launcher)
        return owner

    def approve_code(self, run, owners=()):
        signed = self.store.runs.get(run).signed
        self.store.runs.approve_code(signed, signed.order.code, OPERATOR)
        for owner in owners:
            owner.approve(run, signed.order.code)

    def rounds_done(self, run):
        journal = self.store.run_folder(run) / "out" / "checkpoints" / "rounds.jsonl"
        return max(0, journal.read_bytes().count(b"\n") - 1) if journal.exists() else 0

    def start(self, name):
        with (self.folder / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(self._commands[name], stdout=log, stderr=log)

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def _is_serving(self):
        assert self.processes["coordinator"].poll() is None
        return "Serving" in (self.folder / "coordinator.log").read_text()

    def _launch(self, name, *arguments, launcher=(sys.executable,)):
        self._commands[name] = [*launcher, "-m", "potluck", *map(str, arguments)]
        self.start(name)


class Forked(Deployment):
    """Its processes are forks of one that has imported PyTorch, which spares each some seconds."""

    def start(self, name):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        (log := self.folder / f"{name}.log").touch()
        arguments = self._commands[name][2:], log, dict(os.environ)
        process = context.Process(target=self.entry_point(name), args=arguments, daemon=True)
        process.start()
        self.processes[name] = SimpleNamespace(
            pid=process.pid,
            terminate=process.terminate,
            kill=process.kill,
            wait=process.join,
            poll=lambda: process.exitcode,
        )

    def entry_point(self, name):
        return run_command


def run_command(arguments, log, environment):
    os.environ.clear()
    os.environ.update(environment)
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = arguments
    main()


class Cable(contextlib.AbstractContextManager):
    """Forwards TCP on loopback to `target`, and cuts large uploads part of the way through."""

    def __init__(self):
        self.target = None
        self.cuts = 0
        self._planned = []
        self._era = 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"https://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __exit__(self, *exception):
        self._listener.close()

    def cut_an_upload_after(self, size):
        self._planned.append(size)

    def silence(self):
        """From now on, swallow what the open connections carry, as a firewall that forgets them."""
        self._era += 1

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                member, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=[member], daemon=True).start()

    def _carry(self, member):
        unanswered = [0]  # bytes from the member since the coordinator last spoke
        era = self._era

        def pump(source, sink):
            with contextlib.suppress(OSError):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while chunk := source.recv(2**15):
                    unanswered[0] = unanswered[0] + len(chunk) if source is member else 0
                    if self._cuts_now(unanswered[0]):
                        break
                    if era == self._era:
                        sink.sendall(chunk)
            for end in (source, sink):
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

        with (
            member,
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self.target)) as coordinator,
        ):
            threading.Thread(target=pump, args=[coordinator, member], daemon=True).start()
            pump(member, coordinator)

    def _cuts_now(self, sent):
        with contextlib.suppress(IndexError):
            if sent > self._planned[0]:
                self._planned.pop(0)
                self.cuts += 1
                return True
        return False
