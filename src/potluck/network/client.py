"""The submitter's client: it submits runs, follows them, and downloads their results."""

import json
import logging
import os
import re
import secrets
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from potluck.core import disk
from potluck.core.errors import InputError, RunError, abbreviate, suggest
from potluck.core.fold_scores import combine_folds
from potluck.core.formats import read_stored
from potluck.core.retry import attempts
from potluck.network import transfer
from potluck.network.connection import PROMPT_TIMEOUT, CoordinatorUnreachable
from potluck.network.home import MemberHome
from potluck.network.orders import Bundle, RunOrder, SignedOrder
from potluck.network.protocol import ENDED_STATES, RELEASE, Blob, Offer, RunStatus, validate_input

if TYPE_CHECKING:
    from potluck.engine.recipes.recipe import Recipe
    from potluck.tasks.checks.headers import SourceHeader

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5
PULL_RETRY_PAUSES = (0, 1, 2, 3)


class RunClient:
    """One member's client for the runs of a federation."""

    def __init__(self, home: MemberHome) -> None:
        self.name = home.name
        self._base_models = home.path / "bases"
        """A folder with a file for each submitted run that has a private base model.

        The file holds the path of that model on this machine.
        """
        self.connection = home.connect()

    def offers(self) -> list[Offer]:
        """Return every dataset that a site has registered."""
        return self.connection.ask("GET", "/datasets", list[Offer])

    def submit(self, recipe: "Recipe", code_readers: Sequence[str] = ()) -> str:
        """Sign a request to run a recipe, send it to the coordinator, and return the run's id.

        `code_readers` are the members who may read the recipe's code, besides the sites that it
        asks.
        """
        from potluck.network.schemas import check_schemas  # which imports PyTorch

        recipe, sites = self._with_sites(recipe)
        check_schemas(recipe, sites, self.offers())
        if recipe.evaluate.folds and not recipe.federation.checks_only:
            return self._submit_with_folds(recipe, sites, code_readers)
        return self._submit_one(recipe, sites, code_readers)

    def _submit_with_folds(
        self, recipe: "Recipe", sites: list[str], code_readers: Sequence[str]
    ) -> str:
        """Submit a run for each fold, and then the main run, which names them. Return its id."""
        from potluck.engine.recipes.folds import fold_recipes

        if recipe.evaluate.folds == "sites" and (recipe.aggregation.secure or len(sites) < 2):
            raise InputError(
                'evaluate.folds = "sites" needs two sites or more, and scores each one alone, '
                "which aggregation.secure forbids. Give a number of folds."
            )
        runs: dict[str, str] = {}
        try:
            for name, own in fold_recipes(recipe, sites).items():
                runs[name] = self._submit_one(own, sites, code_readers)
            federation = recipe.federation.model_copy(update={"fold_runs": runs})
            recipe = recipe.model_copy(update={"federation": federation})
            run = self._submit_one(recipe, sites, code_readers)
        except InputError:
            for fold in runs.values():
                self.connection.ask("POST", f"{_run_route(fold)}/cancel", RunStatus)
            raise
        log.info("The owners must also approve a run for each fold: %s.", ", ".join(runs.values()))
        return run

    def _submit_one(self, recipe: "Recipe", sites: list[str], code_readers: Sequence[str]) -> str:
        from potluck.engine.recipes.unseen import with_unseen_drawn
        from potluck.network.grouping import order_datasets
        from potluck.network.recipes import base_model_folder, pack_recipe

        recipe = with_unseen_drawn(recipe, set(sites) - set(recipe.data.test_only))
        tables, bundle = pack_recipe(recipe)
        tables["evaluate"].pop("folds", None)
        is_open = bool(recipe.federation.quorum and not recipe.federation.sites)
        readers = [code_readers] if isinstance(code_readers, str) else code_readers
        run = self.send(self.sign(tables, order_datasets(recipe), sites, is_open, bundle, readers))
        if base := base_model_folder(recipe):
            self._base_models.mkdir(exist_ok=True)
            (self._base_models / run).write_bytes(os.fsencode(base))
        return run

    def sign(
        self,
        tables: dict[str, Any],
        dataset: str | Mapping[str, str | None] | None,
        sites: list[str],
        is_open: bool,
        bundle: Bundle | None,
        code_readers: Sequence[str],
    ) -> SignedOrder:
        """Return a signed order for a recipe's `tables`. The arguments are those of `RunOrder`."""
        order = validate_input(
            RunOrder,
            release=RELEASE,
            coordinator=self.connection.address.identity,
            submitter=self.name,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            nonce=secrets.token_hex(8),
            dataset=dataset,
            sites=sites,
            open=is_open,
            recipe=tables,
            code=bundle and bundle.digest,
            code_readers=list(code_readers),
        )
        text, key = order.model_dump_json(), self.connection.key
        return SignedOrder(
            text=text, key=key.public, signature=key.sign("order", text), bundle=bundle
        )

    def send(self, signed: SignedOrder, same_base_as: str | None = None) -> str:
        """Submit an order, and return its run's id.

        `same_base_as` names an earlier run whose private base model, if any, this run uses too.
        """
        run = self.connection.ask("POST", "/runs", RunStatus, signed).id
        if same_base_as and (known := self._base_models / same_base_as).exists():
            (self._base_models / run).write_bytes(known.read_bytes())
        return run

    def order(self, run: str) -> SignedOrder:
        """Return a run's recipe and any code, as its submitter signed them."""
        signed = self.connection.ask("GET", f"{_run_route(run)}/order", SignedOrder)
        if signed.id != run:
            raise RunError(f"The coordinator sent the order of another run than {run}.")
        return signed

    def fetch(self, run: str, name: str, path: Path) -> bool:
        """Download one file of an ended run. Return False if there is none that you may have."""
        files = self.connection.ask("GET", f"{_run_route(run)}/files", dict[str, Blob])
        if name in files:
            self._download(f"{_run_route(run)}/files/{quote(name)}", files[name], path)
        return name in files

    def check(self, recipe: "Recipe") -> list["SourceHeader"]:
        """Check a recipe against the sites' registered columns, as `submit` does, and return those.

        No site is asked anything.
        """
        from potluck.network.recipes import pack_recipe
        from potluck.network.schemas import check_schemas

        recipe, sites = self._with_sites(recipe)
        pack_recipe(recipe)  # which refuses what cannot travel
        return check_schemas(recipe, sites, self.offers())

    def _with_sites(self, recipe: "Recipe") -> tuple["Recipe", list[str]]:
        """Return the recipe with each of its groups' sites named, and all the sites to ask."""
        from potluck.network.grouping import assign_sites_to_groups

        for group in recipe.groups or [None]:
            if recipe.of(group).data.dataset is None:
                setting = f"groups.{group}.data.dataset" if group else "data.dataset"
                raise InputError(
                    f"The recipe needs {setting}, the name under which the sites registered their "
                    f"data. {suggest('', sorted({offer.name for offer in self.offers()}))}"
                )
        if recipe.groups:
            recipe = assign_sites_to_groups(recipe, self._willing_sites)
        sites = recipe.federation.sites or self._willing_sites(recipe)
        return recipe, sites

    def statuses(self) -> list[RunStatus]:
        """Return the status of every run that this member can see, oldest first."""
        return self.connection.ask("GET", "/runs", list[RunStatus])

    def status(self, run: str) -> RunStatus:
        """Return one run's status."""
        return self.connection.ask("GET", _run_route(run), RunStatus, timeout=PROMPT_TIMEOUT)

    def watch(self, run: str) -> Iterator[RunStatus | CoordinatorUnreachable]:
        """Yield the run's status again and again, until the run ends.

        While the coordinator is unreachable, it yields that error in place of a status.
        """
        latest: RunStatus | CoordinatorUnreachable = self.status(run)
        yield latest
        while isinstance(latest, CoordinatorUnreachable) or latest.state not in ENDED_STATES:
            time.sleep(WATCH_SECONDS)
            try:
                latest = self.status(run)
            except CoordinatorUnreachable as error:
                latest = error
            yield latest

    def cancel(self, run: str) -> RunStatus:
        """Cancel a run, and wait until it has written its last model, which can then be pulled.

        The unfinished runs of its folds are cancelled too.
        """
        status = self.connection.ask("POST", f"{_run_route(run)}/cancel", RunStatus)
        while status.state not in ENDED_STATES:
            time.sleep(WATCH_SECONDS / 5)
            status = self.status(run)
        for fold in (
            self.order(run).order.recipe.get("federation", {}).get("fold_runs") or {}
        ).values():
            if self.status(fold).state not in ENDED_STATES:
                self.connection.ask("POST", f"{_run_route(fold)}/cancel", RunStatus)
        return status

    def resume(self, run: str) -> RunStatus:
        """Resume a failed run from its last finished round, and return its status."""
        return self.connection.ask("POST", f"{_run_route(run)}/resume", RunStatus)

    def find(self, prefix: str | None) -> str:
        """Return the run id that starts with `prefix`.

        If `prefix` is None, return the id of this member's latest run. If this member has submitted
        none, return the id of the latest run that it can see.
        """
        # A coordinator of the first release ignores these, and lists all runs with their sites.
        params = {"prefix": prefix if prefix and prefix.isascii() else "", "sites": "false"}
        runs = self.connection.ask("GET", "/runs", list[RunStatus], params=params)
        if prefix is None:
            runs = [run for run in runs if run.submitter == self.name] or runs
            if not runs:
                raise InputError("There is no run yet. Start one with `potluck submit RECIPE`.")
            return runs[-1].id
        return match_run_id(prefix, [run.id for run in runs])

    def pull(self, run: str, out: Path, base_model: Path | None = None) -> list[str]:
        """Download the files of an ended run that this member may have, and return their names."""
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out} exists and is not an empty folder. Give another --out.")
        if base_model and not base_model.is_dir():
            raise InputError(f"The base model {base_model} is not a folder.")
        files = self.connection.ask("GET", f"{_run_route(run)}/files", dict[str, Blob])
        staging = out.resolve().with_name(f".{out.resolve().name}.{run}")
        try:
            for name, blob in files.items():
                self._download(
                    f"{_run_route(run)}/files/{quote(name)}",
                    blob,
                    staging / _safe_relative_path(name),
                )
            if not base_model and (self._base_models / run).exists():
                base_model = Path(os.fsdecode((self._base_models / run).read_bytes()))
            self._add_fold_scores(staging)
            staging.replace(out)
            set_adapter_base_model(out, base_model)
        except OSError as error:
            raise InputError(f"Cannot write to {out}: {error.strerror}.") from error
        _repeat_warnings(out)
        _write_report(out)
        return list(files)

    def _add_fold_scores(self, out: Path) -> None:
        """Add the scores of a downloaded run's folds to its summary, or say there why it has none.

        Each fold's summary is downloaded as any run's is, so the owners' permissions apply to it.
        """
        summary, summaries = read_stored(out / "summary.json"), {}
        if not (runs := summary.get("fold_runs")):
            return
        for name, run in runs.items():
            if (state := self.status(run).state) != "done":
                problem = f"is {state}. Pull again once it is done"
            else:
                path = out / "folds" / f"{run}.json"
                own = summaries[name] = (
                    read_stored(path) if self.fetch(run, "summary.json", path) else {}
                )
                if own.get("split") == "test" and own["metrics"]:
                    continue
                problem = "has no scores that you may see"
            warning = (
                f"The folds have no result, because run {run} for the fold {name!r} {problem}."
            )
            summary["warnings"] = [*summary.get("warnings", []), warning]
            break
        else:
            left_out = (own["sites"].get(name, {}) for name, own in summaries.items())
            by_site = all(site.get("train_rows") == 0 for site in left_out)
            summary["folds"] = combine_folds(summaries, by_site)
        disk.write_text(out / "summary.json", json.dumps(summary, indent=2) + "\n")

    def _download(self, route: str, blob: Blob, path: Path) -> None:
        for is_last in attempts(PULL_RETRY_PAUSES):
            try:
                transfer.download(self.connection, route, blob, path)
                return
            except CoordinatorUnreachable:
                if is_last:
                    raise

    def sites_offering(self, dataset: str) -> list[str]:
        """Return the sites that have a dataset and let this member train on it."""
        offers = self.offers()
        holders = [offer for offer in offers if offer.name == dataset]
        if not holders:
            known = sorted({offer.name for offer in offers})
            raise InputError(f"No site has a dataset {dataset!r}. {suggest(dataset, known)}")
        willing = sorted(offer.site for offer in holders if offer.grants("train", self.name))
        if unwilling := sorted({offer.site for offer in holders} - set(willing)):
            problem = (
                f"{self.name} may not train on {dataset!r} at {abbreviate(unwilling)}. "
                f"An owner allows it with `potluck site allow {shlex.quote(self.name)}`."
            )
            if not willing:
                raise InputError(problem)
            log.warning("%s", problem)
        return willing

    def _willing_sites(self, recipe: "Recipe") -> list[str]:
        """Return the sites that offer the recipe's dataset to this member."""
        willing = self.sites_offering(recipe.data.dataset or "")
        # Updates are added up in the order of the sites, so use the order that a simulation of the
        # recipe would use.
        simulated = [site for site in recipe.data.sites or {} if site in willing]
        return list(dict.fromkeys(simulated + willing))


def match_run_id(prefix: str, runs: Sequence[str]) -> str:
    """Return the one id among `runs` that starts with `prefix`."""
    matches = [run for run in runs if prefix and run.startswith(prefix)]
    if len(matches) != 1:
        problem = "More than one run starts" if matches else "No run that you can see starts"
        raise InputError(f"{problem} with {prefix!r}.")
    return matches[0]


def _write_report(out: Path) -> None:
    """Write the run's HTML report from the downloaded files, so it shows no withheld result."""
    from potluck.tracking.report.run_report import write_report_or_warn

    write_report_or_warn(out)


def _repeat_warnings(run: Path) -> None:
    """Log a downloaded run's warnings, and say which of its results are withheld."""
    summary = read_stored(run / "summary.json")
    for warning in summary.get("warnings", []):
        log.warning("%s", warning)
    for what in ("model", "metrics"):
        if members := summary.get(f"{what}_withheld_by"):
            log.warning("The run's %s: withheld by %s.", what, abbreviate(members))


def _run_route(run: str) -> str:
    if not re.fullmatch("[0-9a-f]{16}", run):
        raise InputError(f"{run!r} is not a run's id.")
    return f"/runs/{run}"


def _safe_relative_path(name: str) -> PurePosixPath:
    """Return a file name from the coordinator as a path. Refuse one outside the run's folder."""
    path = PurePosixPath(name)
    if path.is_absolute() or not path.parts or ".." in path.parts or set(name) & set("\\:\0"):
        raise RunError(f"The coordinator offers a file outside the run's folder: {name!r}.")
    return path


_ADAPTER_CONFIG = "adapter_config.json"
_BASE_MODEL_KEY = "base_model_name_or_path"


def set_adapter_base_model(run: Path, base: Path | None) -> None:
    """Make the LoRA adapters in a downloaded run refer to this machine's copy of their base model.

    An adapter records the folder of its base model. In a downloaded adapter, that is a folder on
    the coordinator's machine. `base` is the folder on this machine, or None if it is not known.
    """
    absent = set()
    for path in run.glob(f"*/{_ADAPTER_CONFIG}"):
        config = json.loads(path.read_bytes())
        remote_base = config[_BASE_MODEL_KEY]
        if base:
            local_base, readme = base.resolve().as_posix(), path.with_name("README.md")
            path.write_text(json.dumps(config | {_BASE_MODEL_KEY: local_base}, indent=2))
            readme_text = readme.read_text(encoding="utf-8")
            readme.write_text(
                readme_text.replace(repr(remote_base), repr(local_base)), encoding="utf-8"
            )
        elif _is_absolute_path(remote_base) and not Path(remote_base).is_dir():
            absent.add(PureWindowsPath(remote_base).name)
    for name in absent:
        log.warning(
            "The model is an adapter for the private base model %r, which does not travel. "
            "To use it, pull again with --base-model FOLDER.",
            name,
        )


def _is_absolute_path(name: str) -> bool:
    return PurePosixPath(name).is_absolute() or PureWindowsPath(name).is_absolute()
