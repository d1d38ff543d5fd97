"""Which libraries a command loads. Each command runs in a process of its own."""

import json
import subprocess
import sys

import pytest

PROBE = """
import atexit, json, sys
from pathlib import Path
target = Path(sys.argv.pop(1))
atexit.register(lambda: target.write_text(json.dumps(list(sys.modules))))
from potluck.__main__ import start
start()
"""


def loaded_by(folder, *arguments):
    """Run a command that must succeed, and return the names of the modules that it loaded."""
    command = [sys.executable, "-c", PROBE, "modules.json", *map(str, arguments)]
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, (arguments, finished.stderr)
    return set(json.loads((folder / "modules.json").read_text()))


@pytest.mark.slow
def test_a_run_on_tables_loads_only_what_its_recipe_uses(clinics, tmp_path):
    loaded = loaded_by(tmp_path, "run", clinics, "--out", "run")
    assert (tmp_path / "run" / "report.html").exists()
    assert {"torch", "pygal", "potluck.tasks.classification"} <= loaded
    libraries = {"cryptography", "httpx", "pandas", "PIL", "scipy", "sklearn"}
    parts = {"pyarrow.acero", "pyarrow.parquet", "torch._dynamo"}
    ours = {"potluck.strategies.atc", "potluck.tasks.statistics", "potluck.tasks.text.chat"}
    assert loaded & (libraries | parts | ours) == set()
