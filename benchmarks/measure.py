"""Time a command, sample the memory of all the processes that it starts, and format times."""

import contextlib
import ctypes
import os
import re
import select
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

PR_SET_CHILD_SUBREAPER = 36
LEAST_PAUSE_SECONDS = 0.25


@dataclass
class Measured:
    seconds: float
    memory: list[float]
    """Samples, in MiB, of the proportional set size: shared pages count once."""
    output: str


def measure(command, environment=None):
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # keeps daemons in our tree
    with tempfile.TemporaryFile("w+") as log:
        started, memory, pause = time.perf_counter(), [], LEAST_PAUSE_SECONDS
        environment = os.environ | (environment or {})
        child = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        exited = os.pidfd_open(child.pid)
        while not select.select([exited], [], [], pause)[0]:
            before = time.process_time()
            memory.append(sum(map(_memory, psutil.Process().children(recursive=True))))
            pause = max(LEAST_PAUSE_SECONDS, 40 * (time.process_time() - before))  # 2.5% of a core
        seconds, status = time.perf_counter() - started, child.wait()
        os.close(exited)
        _end_descendants()
        log.seek(0)
        output = log.read()
    if status:
        raise SystemExit(f"{command} ended with status {status}:\n{output[-4000:]}")
    return Measured(seconds, memory, output)


def median_with_range(values, digits=2):
    """Return text such as "0.53 (0.47 to 0.68)"."""
    middle, low, high = (f"{pick(values):.{digits}f}" for pick in (median, min, max))
    return f"{middle} ({low} to {high})"


def ratio_with_range(times, reference_times):
    """Divide each time by the reference's in the same turn, and give the ratios as text."""
    return median_with_range([a / b for a, b in zip(times, reference_times, strict=True)])


def _memory(process):
    with contextlib.suppress(OSError):
        if found := re.search(
            r"Pss:\s+(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        ):
            return int(found[1]) / 1024
    return 0


def _end_descendants():
    while left := psutil.Process().children(recursive=True):
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, timeout=5)
