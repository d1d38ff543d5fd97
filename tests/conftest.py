"""Fixtures for every test. What tests import is in `support`."""

import logging
import os
import sys
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from support.clinics import write_clinics

from potluck.cli.main import main

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports onnxruntime


@pytest.fixture(autouse=True)
def _one_thread():
    """Forking is safe only while OpenMP has no threads, and tiny models gain nothing from them."""
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """Tests kill processes, but cut no power."""
    with mock.patch.object(os, "fsync", lambda descriptor: None):
        yield


@pytest.fixture
def clinics(tmp_path):
    """The path of a short recipe, beside the CSV files of its three sites."""
    return write_clinics(tmp_path / "clinics")


@dataclass(frozen=True)
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run `potluck ARGUMENTS...` in this process, with `tmp_path` as the working directory."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("potluck")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["potluck", *map(str, arguments)])
        handlers, propagate, level = logger.handlers, logger.propagate, logger.level
        capsys.readouterr()
        try:
            with pytest.raises(SystemExit) as end:
                main()
        finally:
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)
        return Finished(end.value.code, *capsys.readouterr())

    return run
