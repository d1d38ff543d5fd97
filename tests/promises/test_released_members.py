"""A site and a submitter that run the first release's code take part in today's federation."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest
import tomlkit
from support import runs
from support.clinics import write_clinics
from support.deployment import PATIENCE_SECONDS, Deployment, wait_until

import potluck
from potluck.network.coordinator.store.members import OPERATOR
from potluck.network.protocol import Invite

pytestmark = pytest.mark.slow

RELEASE = "7a33e71"
REPOSITORY = Path(__file__).parents[2]
SITES = ("north", "west")
"""North runs the released code, and west today's."""

COMMAND = """
import sys, potluck
print("Running", potluck.__file__, file=sys.stderr, flush=True)
from potluck.cli.main import main
main()
"""
"""The `potluck` command, which first says where its code is."""


class ReleasedMember:
    """A member who does everything with the released `potluck` command."""

    def __init__(self, source, home):
        self.home = home
        self.greeting = f"Running {source / 'potluck' / '__init__.py'}\n"
        self._environment = os.environ | {"PYTHONPATH": str(source), "POTLUCK_HOME": str(home)}

    def start(self, *arguments, **streams):
        command = [sys.executable, "-P", "-c", COMMAND, *map(str, arguments)]
        return subprocess.Popen(command, env=self._environment, text=True, **streams)

    def run(self, *arguments):
        """Run a command to its end, and return what it prints."""
        with self.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            try:
                out, err = process.communicate(timeout=PATIENCE_SECONDS)
            finally:
                process.kill()
        assert process.returncode == 0, err
        assert err.startswith(self.greeting)
        return out


@pytest.fixture(scope="module")
def released_source(tmp_path_factory):
    git = ["git", "-C", REPOSITORY]
    try:
        subprocess.run([*git, "cat-file", "-e", RELEASE], capture_output=True, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"It needs the git history, which holds the released code as {RELEASE}.")
    archive = subprocess.check_output([*git, "archive", RELEASE, "src"])
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


@pytest.fixture(scope="module")
def federation(released_source, tmp_path_factory):
    """Today's coordinator and site beside the released site. Gives the submitter and a recipe."""
    folder = tmp_path_factory.mktemp("federation")
    recipe = write_clinics(folder / "clinics")
    ada, north = (ReleasedMember(released_source, folder / name) for name in ("ada", "north"))
    log = folder / "north.log"
    with Deployment(folder) as deployment, log.open("w") as file:
        deployment.add_site("west", recipe.with_name("west.csv"))
        ada.run("join", deployment.store.invite(Invite(name="ada", role="submitter"), OPERATOR))
        invitation = deployment.store.invite(Invite(name="north"), OPERATOR)
        data = f"data={recipe.with_name('north.csv')}"
        north.run("join", invitation, "--data", data, "--no-start")
        north.run("site", "allow", "ada", "--standing")
        site = north.start("site", "start", "--threads", 1, "--device", "cpu", stderr=file)
        deployment.processes["north"] = site
        assert wait_until(log.read_text).startswith("Running")
        yield ada, recipe
    assert log.read_text().startswith(north.greeting)


def real_and_simulated(federation, folder, settings):
    """Return the folders of one recipe's run in the federation, and of today's simulation."""
    submitter, clinics = federation
    recipe = tomllib.loads(clinics.read_text()) | settings
    (folder / "recipe.toml").write_text(tomlkit.dumps(recipe | {"data": {"dataset": "data"}}))
    status = json.loads(submitter.run("submit", folder / "recipe.toml", "--watch", "--json"))
    assert (status["state"], status["rounds_done"]) == ("done", 3)
    assert {site["name"]: site["rounds_missed"] for site in status["sites"]} == dict.fromkeys(
        SITES, 0
    )
    submitter.run("pull", status["id"], "--out", folder / "real")
    files = {site: str(clinics.with_name(f"{site}.csv")) for site in SITES}
    potluck.run(
        recipe | {"data": {"sites": files}}, out=folder / "simulated", workers=1, device="cpu"
    )
    return folder / "real", folder / "simulated"


REPEATABLE = {
    "scaffold": {"strategy": {"name": "scaffold"}},
    "secure": {"aggregation": {"secure": True}},
    "compressed": {"compression": {"method": "int4"}},
    "personal": {"personal": {"private": "1"}},
    "large": {"model": {"hidden": [600, 600]}, "evaluate": {"every": 1}},
}


def test_runs_end_with_the_bits_of_their_simulations(federation, tmp_path, subtests):
    """One test, so that parallel test processes do not each start the federation."""
    for name, settings in REPEATABLE.items():
        with subtests.test(name):
            (tmp_path / name).mkdir()
            real, simulated = real_and_simulated(federation, tmp_path / name, settings)
            assert runs.model_bytes(real) == runs.model_bytes(simulated)
            assert runs.records(real) == runs.records(simulated)

    with subtests.test("record privacy, whose noise cannot be repeated"):
        real, simulated = real_and_simulated(federation, tmp_path, {"privacy": {"epsilon": 8}})
        spent, expected = (runs.summary(run)["privacy"]["sites"] for run in (real, simulated))
        assert spent == expected
        assert all(7 < spent[site]["epsilon"] <= 8 for site in SITES)
