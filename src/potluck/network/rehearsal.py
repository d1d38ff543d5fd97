"""Rehearsals, which `potluck run --rehearse` starts.

A rehearsal runs a recipe as a real federation on this machine. The coordinator and each site are
separate processes, which talk over loopback.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, cast

import pyarrow.parquet as pq

from potluck.core.errors import InputError, RunError
from potluck.core.run_warnings import warn
from potluck.data.people import table_with_people
from potluck.data.readers import ReadSettings, source_path
from potluck.data.settings import DataSettings
from potluck.data.sites import COMMON_TEST, SiteData
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.results.site_models import SITES, site_folder
from potluck.engine.rounds.coordinator import Progress
from potluck.engine.rounds.journal import RoundRecord
from potluck.models.settings import is_base_model
from potluck.network.allowlist import service_addresses
from potluck.network.client import RunClient
from potluck.network.connection import CoordinatorUnreachable
from potluck.network.coordinator.store import CoordinatorStore
from potluck.network.coordinator.store.members import OPERATOR
from potluck.network.home import MemberHome
from potluck.network.identity import Invitation, key_fingerprint
from potluck.network.protocol import (
    DATASET_PARTS,
    RIGHTS,
    DatasetPart,
    Invite,
    Permissions,
    validate_input,
)
from potluck.network.recipes import base_model_folder, held_out_file, init_folder, pack_recipe
from potluck.network.site import personal_model
from potluck.network.site.approval import needs_explicit_approval
from potluck.network.site.owner import SiteOwner
from potluck.network.site.policy import PinnedKey, edit_policy
from potluck.network.site.policy_sync import PolicySync
from potluck.network.site.registration import describe_dataset
from potluck.network.site.storage import run_folder

MAX_SITES = 32
"""The most sites in a rehearsal, where each is a process with its own PyTorch."""
START_SECONDS = 300
SUBMITTER = "(submitter)"
DATASET = "rehearsal"


def rehearse(
    recipe: Recipe, sites: Mapping[str, SiteData], threads: int, out: Path, progress: Progress
) -> dict[str, Any]:
    """Run a recipe with a coordinator process and a process for each of `sites`.

    Each site trains with `threads` threads. Download the run's results to `out`, and return its
    summary.
    """
    if len(sites) > MAX_SITES:
        raise InputError(f"A rehearsal takes up to {MAX_SITES} sites, and this has {len(sites)}.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"A rehearsal starts afresh, and {out} is not empty. Give another --out.")
    if recipe.privacy and recipe.privacy.ledger:
        raise InputError("A rehearsal's sites would not write to privacy.ledger. Remove it.")
    if recipe.prepare and any(recipe.of(group).data.partition for group in recipe.groups or [None]):
        raise InputError("To rehearse [prepare], give each site a file of its own, in data.sites.")
    if recipe.evaluate.folds:
        warn("A rehearsal runs only the main run, and leaves out evaluate.folds.")
        evaluate = recipe.evaluate.model_copy(update={"folds": None})
        recipe = recipe.model_copy(update={"evaluate": evaluate})
    invites = {site: validate_input(Invite, name=site) for site in sites}
    with tempfile.TemporaryDirectory(prefix="potluck-") as scratch, ExitStack() as stack:
        local_federation = _LocalFederation(Path(scratch), recipe, stack)
        submitter = local_federation.enrol(Invite(name=SUBMITTER, role="submitter"))
        homes = {site: local_federation.enrol(invite) for site, invite in invites.items()}
        for site, data in sites.items():
            local_federation.start_site(homes[site], data, submitter, threads)
        runs = RunClient(submitter)
        stack.callback(runs.connection.close)
        run = runs.submit(_as_submitted(recipe, sites))
        if (stored := local_federation.store.runs.get(run)) and stored.order.code:
            local_federation.store.runs.approve_code(stored.signed, stored.order.code, OPERATOR)
        local_federation.approve(run)
        _follow_run(runs, run, local_federation, recipe.planned_rounds, progress)
        runs.pull(run, out)
        for site, home in homes.items():
            personal_file = run_folder(home, run) / personal_model.PERSONAL_MODEL_FILE
            if "train" in sites[site].splits and personal_file.exists():
                SiteOwner(home).export(run, site_folder(out / SITES, site))
    summary: dict[str, Any] = json.loads((out / "summary.json").read_text())
    return summary


def _as_submitted(recipe: Recipe, sites: Mapping[str, SiteData]) -> Recipe:
    """Change a simulation's recipe into one that a real federation can run.

    The result names a registered dataset and all of `sites`, and has no quorum or deadline.
    """
    groups = {
        name: group.model_copy(
            update={
                "data": _as_registered(group.data),
                "sites": [site for site, data in sites.items() if data.group == name],
            }
        )
        for name, group in recipe.groups.items()
    }
    everyone = {"sites": list(sites), "quorum": None, "deadline": None}
    federation = recipe.federation.model_copy(update=everyone)
    changes = {"data": _as_registered(recipe.data), "groups": groups, "federation": federation}
    return recipe.model_copy(update=changes)


def _as_registered(settings: DataSettings) -> DataSettings:
    """Change a simulation's `[data]` settings to use the dataset that each site process registers.

    Every site registers its rows under the name `DATASET`. Settings that were already applied to
    those rows are turned off, so that they do not apply twice.
    """
    data: dict[str, Any] = {"dataset": DATASET}
    if settings.partition:  # each site registers rows that are already sampled and split
        data |= {"validation": 0.0, "sample": 1.0, "limit": None, "test_only": []}
    elif not isinstance(settings.validation, float):
        data["validation"] = 0.0
    return settings.model_copy(update=data)


def _follow_run(
    runs: RunClient,
    run: str,
    local_federation: "_LocalFederation",
    rounds: int | None,
    progress: Progress,
) -> None:
    """Show a run's progress until it ends. Raise if it fails, or if a site declines it."""
    with progress("rehearsal", 0, rounds) as advance:
        shown = 0
        for status in runs.watch(run):
            local_federation.require_alive()
            if isinstance(status, CoordinatorUnreachable):
                continue
            if status.rounds_done > shown:
                shown = status.rounds_done
                advance(cast(RoundRecord, {"round": shown, "loss": status.loss}))
            if status.state == "done" and shown != rounds:
                advance(cast(RoundRecord, {"round": shown, "loss": status.loss, "converged": True}))
            declined = [f"{s.name} {s.doing}" for s in status.sites if s.verdict == "declined"]
            if declined or status.state == "failed":
                logs = "".join(site.log for site in status.sites)
                raise RunError(f"{logs}{' '.join([status.detail, *declined]).strip()}")


class _LocalFederation:
    """A temporary federation on this machine: its coordinator and site processes, and folders."""

    def __init__(self, folder: Path, recipe: Recipe, stack: ExitStack) -> None:
        self._folder = folder
        self._recipe = recipe
        self._stack = stack
        self._processes: dict[Path, subprocess.Popen[bytes]] = {}
        self._member_count = 0
        self._sites: list[MemberHome] = []
        tables, self._bundle = pack_recipe(recipe)
        self._models = {}
        if is_base_model(recipe.model.name):
            self._models = {tables["model"]["name"]: base_model_folder(recipe)}
        if init := init_folder(recipe):
            self._models[tables["model"]["init"]] = init
        self.store = CoordinatorStore(folder / "coordinator", create=True)
        stack.callback(self.store.database.close)
        models = [f"--model={name}={path or ''}" for name, path in self._models.items()]
        outside = [f"--outside={address}" for address in service_addresses(recipe)]
        named = recipe.strategy.strategy_traits().coordinator_files
        files = [recipe.data.root / Path(file).expanduser() for file in named]
        for file in filter(None, [held_out_file(recipe), *files]):
            outside.append(f"--outside={file.name}={file}")
        self._start("serve", f"--store={self.store.path}", "--port=0", *models, *outside)
        deadline = time.monotonic() + START_SECONDS
        while self.store.setting("url") is None:
            self.require_alive()
            if time.monotonic() > deadline:
                raise RunError(f"The coordinator did not start within {START_SECONDS} s.")
            time.sleep(0.05)

    def enrol(self, invite: Invite) -> MemberHome:
        """Make a home folder for a new member, and join from it."""
        self._member_count += 1
        home = MemberHome(self._folder / f"member-{self._member_count}")
        home.join(Invitation.parse(self.store.invite(invite, OPERATOR)), None)
        return home

    def start_site(
        self, home: MemberHome, data: SiteData, submitter: MemberHome, threads: int
    ) -> None:
        """Register a site's data, allow all that the run needs, and start the site's process."""
        recipe = self._recipe
        dataset = describe_dataset(DATASET, *self._sources(home, data), None, None)
        dataset.columns.not_ids = recipe.of(data.group).data.not_ids or []
        rights = Permissions.model_validate({right: [SUBMITTER] for right in RIGHTS})
        dataset.public = dataset.public.model_copy(update={"permissions": rights})
        dataset.standing, dataset.is_rehearsal = [SUBMITTER], True
        with edit_policy(home) as policy:
            policy.datasets[DATASET] = dataset
            pin = PinnedKey(fingerprint=key_fingerprint(submitter.key.public), confirmed=True)
            policy.pins[SUBMITTER] = pin
            policy.code = [self._bundle.digest] if self._bundle else []
            policy.models = self._models
            for resource in recipe.task.task_traits().external_addresses:
                file = None if "://" in resource else recipe.data.root / Path(resource).expanduser()
                policy.outside[file.name if file else resource] = file
            addresses = (
                recipe.hub and recipe.hub.peer_address(home.name),
                recipe.tracking.wandb_address,
            )
            policy.outside |= {address: None for address in addresses if address}
        with closing(home.connect()) as connection:
            PolicySync(home, connection).publish(policy)
        machine = f"--device={recipe.device}", f"--threads={threads}"
        self._start("site", "start", f"--home={home.path}", *machine)
        self._sites.append(home)

    def approve(self, run: str) -> None:
        """Approve the run at each site where approving its submitter in advance is not enough."""
        for home in self._sites:
            if needs_explicit_approval(self._recipe, home.name):
                with edit_policy(home) as policy:
                    policy.decisions[run] = True

    def require_alive(self) -> None:
        """Raise `RunError` if any process has ended, and quote the end of that process's log."""
        for log, process in self._processes.items():
            if process.poll() is not None:
                output = log.read_text(errors="replace")[-2000:]
                raise RunError(f"A process of the rehearsal ended early. It said:\n{output}")

    def _sources(
        self, home: MemberHome, data: SiteData
    ) -> tuple[dict[DatasetPart, str], dict[str, Any]]:
        """Return a site's train, validation and test files, and the settings for reading them.

        If the recipe divides one source among the sites, a site has no files of its own. Its share
        of the rows is then written to new Parquet files.
        """
        settings, site = self._recipe.of(data.group).data, home.name
        if settings.partition:
            paths = {
                part: home.path / f"{part}.parquet" for part in DATASET_PARTS if part in data.rows
            }
            for part, path in paths.items():
                pq.write_table(table_with_people(data.rows[part], settings.group), path)
            return {part: str(path) for part, path in paths.items()}, {}
        named: dict[DatasetPart, Any] = {
            "train": settings.sites or {data.group or "site-1": settings.path},
            "validation": settings.validation,
            "test": settings.test,
        }
        sources = {}
        for part, given in named.items():
            by_site = given
            if isinstance(given, str):
                by_site = {site if data.group else COMMON_TEST: given}
            if isinstance(by_site, dict) and site in by_site:
                on_hub = source_path(by_site[site], settings.root) is None
                local = settings.root / Path(by_site[site]).expanduser()
                sources[part] = by_site[site] if on_hub else str(local)
        reading = settings.model_dump(include=set(ReadSettings.model_fields), exclude_none=True)
        if settings.opener:
            reading["opener"] = str(settings.root / Path(settings.opener).expanduser())
        return sources, reading

    def _start(self, *arguments: str) -> None:
        """Start a `potluck` command in a process that ends with the rehearsal."""
        log = self._folder / f"process-{len(self._processes)}.log"
        # These variables are meant for a real coordinator or site on this machine.
        services = "POTLUCK_SERVE_", "POTLUCK_SITE_"
        environment = {k: v for k, v in os.environ.items() if not k.startswith(services)}
        with log.open("wb") as file:
            # The child's input is a pipe, which closes however this process ends. The child
            # then exits too.
            process = self._processes[log] = subprocess.Popen(
                [sys.executable, "-m", "potluck", *arguments, "--until-input-ends"],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env=environment,
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
