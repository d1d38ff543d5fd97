"""A real run across a slow and lossy network that is also cut for a minute.

Usage: benchmarks/isolated.sh python benchmarks/bad_network.py

For Linux. The coordinator and each of three sites get a network namespace of their own, whose only
way out is a TUN device. A thread of this script carries the IP packets between those devices, and
delays and drops them, so the kernel needs no netem. The exit status is 1 if the model differs from
that of an undisturbed run, or if a party takes over 30 s to notice the cut.
"""

import argparse
import ctypes
import fcntl
import os
import random
import select
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.clinics import SIZES, write_clinics
from support.deployment import Forked, run_command, wait_until
from support.runs import model_bytes, records

COORDINATOR, PORT = "10.77.0.1", 8443
CLONE_NEWNET, TUNSETIFF, IFF_TUN_WITHOUT_HEADER = 0x40000000, 0x400454CA, 0x1001
NOTICE_SECONDS = 30
libc = ctypes.CDLL(None, use_errno=True)


def call_libc(name, *arguments):
    if getattr(libc, name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def enter_new_namespace(address):
    """Move this thread into a new namespace. Return its TUN device, and a path that names it."""
    call_libc("unshare", CLONE_NEWNET)
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"wire", IFF_TUN_WITHOUT_HEADER))
    for command in ("link set lo up", f"address add {address}/24 dev wire", "link set wire up"):
        subprocess.run(["ip", *command.split()], check=True)
    namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    return device, f"/proc/{os.getpid()}/fd/{namespace}"


class PacketRelay(threading.Thread):
    """Carries IPv4 packets between TUN devices, each packet after `delay` seconds or not at all."""

    def __init__(self, devices, seed):
        super().__init__(daemon=True)
        self.delay = self.loss = 0.0
        self.is_cut = False
        self.carried = self.lost = 0
        self._devices = {socket.inet_aton(address): own for address, own in devices.items()}
        self._rng = random.Random(seed)

    def run(self):
        under_way = deque()
        while True:
            pause = max(0, under_way[0][0] - time.monotonic()) if under_way else None
            for source in select.select(self._devices.values(), [], [], pause)[0]:
                packet = os.read(source, 2**16)
                sink = self._devices.get(packet[16:20]) if packet[0] >> 4 == 4 else None
                if sink is None or self.is_cut:
                    continue
                if self._rng.random() < self.loss:
                    self.lost += 1
                else:
                    self.carried += 1
                    under_way.append((time.monotonic() + self.delay, sink, packet))
            while under_way and under_way[0][0] <= time.monotonic():
                os.write(*under_way.popleft()[1:])


class AcrossNamespaces(Forked):
    """A federation whose sites each run in their own network namespace."""

    def __init__(self, folder, namespaces):
        super().__init__(folder, f"https://{COORDINATOR}:{PORT}")
        self._namespaces = namespaces

    def __enter__(self):
        serving = "--store", self.store.path, "--host", COORDINATOR, "--url", self._url
        self._launch("coordinator", "serve", *serving)
        return self

    def entry_point(self, name):
        return partial(run_in, self._namespaces[name]) if name in SIZES else run_command


def run_in(namespace, *arguments):
    call_libc("setns", os.open(namespace, os.O_RDONLY), CLONE_NEWNET)
    run_command(*arguments)


def cut(relay, federation, client, run, seconds):
    """Drop every packet for so long. Return the seconds until each party had noticed."""
    logs = {site: federation.folder / f"{site}.log" for site in SIZES}
    before = {site: log.read_text().count("Trying again") for site, log in logs.items()}
    relay.is_cut, began, noticed = True, time.monotonic(), {}
    while (passed := time.monotonic() - began) < seconds:
        for site, log in logs.items():
            if log.read_text().count("Trying again") > before[site]:
                noticed.setdefault(site, passed)
        if "coordinator" not in noticed and client.status(run)["held_up_by"]:
            noticed["coordinator"] = passed
        time.sleep(0.25)
    relay.is_cut = False
    return {party: noticed.get(party, float("inf")) for party in ("coordinator", *SIZES)}


def compare(federation, relay, recipe, options):
    """Train once undisturbed and once on the bad network, and return whether all went well."""
    client = federation.submitter()
    for site in SIZES:
        federation.add_site(site, recipe.with_name(f"{site}.csv"))
    settings = {"rounds": options.rounds, "data": {"dataset": "data"}}
    settings |= {"model": {"hidden": [200, 200]}, "local": {"lr": 0.02}}
    client.wait(calm := client.submit(recipe, **settings))

    relay.delay, relay.loss, relay.carried = options.delay, options.loss, 0
    run = client.submit(recipe, **settings)
    wait_until(lambda: federation.rounds_done(run) >= options.rounds // 2, 0.1)
    time.sleep(random.Random(options.seed).uniform(0, 3))  # so that transfers are under way
    noticed = cut(relay, federation, client, run, options.cut)
    healed, done = time.monotonic(), federation.rounds_done(run)
    if done == options.rounds:
        sys.exit("The run was over before the cut. Give more --rounds.")
    wait_until(lambda: federation.rounds_done(run) > done, 0.1)
    print(f"Cut for {options.cut:g} s in round {done + 1}. Seconds until each party noticed:")
    print(", ".join(f"{party} {seconds:.1f}" for party, seconds in noticed.items()))
    print(f"That round ended {time.monotonic() - healed:.1f} s after the network came back.")
    client.wait(run)
    print(f"Outside the cut, {relay.lost:,} of {relay.lost + relay.carried:,} packets were lost.")

    one, other = (client.pull(own, federation.folder / own) for own in (run, calm))
    is_same = (model_bytes(one), records(one)) == (model_bytes(other), records(other))
    print(
        f"The model and the metrics {'equal' if is_same else 'DIFFER from'} the undisturbed run's."
    )
    return is_same and max(noticed.values()) <= NOTICE_SECONDS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=0.1, help="seconds, in each direction")
    parser.add_argument("--loss", type=float, default=0.01, help="a share, in each direction")
    parser.add_argument("--cut", type=float, default=60, help="seconds, and more than 30")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    devices, namespaces = {COORDINATOR: enter_new_namespace(COORDINATOR)[0]}, {}
    for number, site in enumerate(SIZES, 2):
        address = f"10.77.0.{number}"
        with ThreadPoolExecutor(1) as thread:
            devices[address], namespaces[site] = thread.submit(
                enter_new_namespace, address
            ).result()
    (relay := PacketRelay(devices, options.seed)).start()
    with (
        tempfile.TemporaryDirectory() as folder,
        AcrossNamespaces(Path(folder), namespaces) as federation,
    ):
        went_well = compare(federation, relay, write_clinics(Path(folder, "clinics")), options)
    sys.exit(not went_well)


if __name__ == "__main__":
    main()
