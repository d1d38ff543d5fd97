"""The command's conduct as a process: full and closed outputs, an early Ctrl-C, and file modes."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from support.runs import summary

import potluck

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="needs /dev/full, modes and signals"
)
COMMAND = [sys.executable, "-m", "potluck"]


def to_full_disk(*arguments):
    with Path("/dev/full").open("w") as full:
        command = [*COMMAND, *arguments]
        return subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)


def test_output_to_a_full_disk_is_one_line_of_error():
    done = to_full_disk("--version")
    assert done.returncode == 1
    assert done.stderr == "Error: Cannot write the output: No space left on device.\n"


@pytest.mark.slow
def test_a_run_finishes_although_its_reader_has_gone(clinics, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    subprocess.run(
        [*COMMAND, "run", clinics, "--out", tmp_path / "run"], stdout=writer, stderr=writer
    )
    os.close(writer)
    assert summary(tmp_path / "run")["status"] == "done"
    done = to_full_disk("predict", tmp_path / "run", clinics.with_name("north.csv"))
    assert done.returncode == 1
    assert done.stderr == "Error: Cannot write the output: No space left on device.\n"


@pytest.mark.parametrize(
    "interrupt",
    [
        "signal.raise_signal(signal.SIGINT)",
        "try: signal.raise_signal(signal.SIGINT)\nfinally: raise ImportError('half loaded')",
    ],
)
def test_an_interrupt_while_the_command_loads_prints_nothing(tmp_path, interrupt):
    prologue = "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    (tmp_path / "typer.py").write_text(prologue + interrupt)
    done = subprocess.run([*COMMAND, "--help"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")


def test_whoever_may_read_a_runs_folder_may_read_its_tensors(clinics, tmp_path, cli):
    before = os.umask(0o027)
    try:
        potluck.run(clinics, out=tmp_path / "run", workers=1, rounds=1)
        (tmp_path / "run" / "model" / "model.safetensors").chmod(0o600)  # as the release left it
        assert cli("export", tmp_path / "run", tmp_path / "exported").status == 0
    finally:
        os.umask(before)
    for folder in ("run/best", "run/checkpoints", "exported"):
        files = (tmp_path / folder).glob("*.safetensors")
        assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o640}


def test_the_quick_exit_keeps_the_status_and_closes_what_a_users_code_left_open(tmp_path):
    script = """
import atexit, sys
from potluck.__main__ import start
from potluck.cli import main
log = open("log.txt", "w")
log.write("during")
atexit.register(log.write, " and after")
sys.modules["torch"] = None  # as if it were loaded
main.main = lambda: sys.exit(3)
start()
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 3
    assert (tmp_path / "log.txt").read_text() == "during and after"
