"""Ray only ever runs in a network namespace that has nothing but loopback."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ISOLATED = Path(__file__).parents[2] / "benchmarks" / "isolated.sh"

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")


def run_isolated(*arguments, **environment):
    """Run Python there, with a scratch HOME. Without such a namespace, the test is skipped."""
    if sys.platform != "linux" or subprocess.run([ISOLATED, "true"], check=False).returncode:
        pytest.skip("cannot make a loopback-only network namespace, and Ray must not run outside")
    environment["RAY_worker_niceness"] = "0"  # by default, other tests would starve its workers
    with tempfile.TemporaryDirectory() as home:  # short enough for the paths of Ray's sockets
        environment |= dict.fromkeys(("HOME", "RAY_TMPDIR", "TMPDIR"), home)
        command = [ISOLATED, sys.executable, *arguments]
        subprocess.run(command, env=os.environ | environment, check=True, timeout=1800)
