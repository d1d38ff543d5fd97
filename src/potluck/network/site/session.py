"""A site's part in one approved run: it turns jobs into replies."""

import hmac
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from potluck.core import disk, messages
from potluck.core.errors import RunError
from potluck.core.messages import Message
from potluck.core.run_warnings import recording, sendable
from potluck.core.steps import Reply, StepKind, StepSpec, engine_step_spec
from potluck.core.transport import Call, SiteRequest
from potluck.data.sites import SiteData
from potluck.engine.recipes.base_model import check_base_fits
from potluck.engine.recipes.protections import make_protections
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.rounds.site_baseline import SiteBaseline
from potluck.engine.sites.assessment import SiteAssessment
from potluck.engine.sites.splits import warn_of_unfamiliar_rows
from potluck.engine.sites.states import SiteStates
from potluck.engine.sites.torchrun import DataSource, make_runtime, threads_per_rank
from potluck.network.allowlist import ResourceAllowlist
from potluck.network.protocol import Job
from potluck.network.site.approval import RunRequest
from potluck.network.site.datasets import read_dataset
from potluck.network.site.key_store import SiteKeyStore
from potluck.network.site.names import NamesSent
from potluck.network.site.personal_model import save_personal_model
from potluck.network.site.policy import RegisteredDataset, SitePolicy
from potluck.network.site.privacy_budget import SiteRunLedger
from potluck.network.site.publishing import PublishingCallback
from potluck.network.site.replays import require_state
from potluck.network.site.storage import record_sent, run_folder
from potluck.network.site.versions import DIGEST_FILE, record_version
from potluck.protections.secure_aggregation.protection import call_label
from potluck.tasks.checks.steps import CHECK_STEPS
from potluck.training.callbacks import TrainingCallback


class RunSession:
    """One approved run at this site. Making a session runs the run's code and reads the data."""

    def __init__(self, request: RunRequest, policy: SitePolicy, machine: dict[str, Any]) -> None:
        self._site, folder = request.home.name, request.folder
        allowlist = ResourceAllowlist(policy.models, policy.outside, self._site)
        recipe = self._recipe = request.recipe.open(folder / "root", allowlist, **machine)
        registered = policy.datasets[request.dataset]
        with recording() as self._warnings:
            data, digest = read_dataset(registered, recipe, self._site)
        if earlier := recipe.federation.continues:  # or trained rows could become held-out ones
            used = run_folder(request.home, earlier) / DIGEST_FILE
            if used.exists():
                _require_same_data(used, digest)
        _require_same_data(folder / DIGEST_FILE, digest)
        self._version = record_version(folder, policy, request.dataset)
        self._version_warnings: list[str] = []
        # The fingerprint is keyed with a signature, so that nobody can test a guess at the data.
        secret = request.home.key.sign("fingerprint", "").encode()
        self._fingerprint = hmac.new(secret, digest.encode(), "sha256").hexdigest()
        source = DataSource(
            "site", {"site": self._site, "dataset": registered.model_dump_json()}, digest
        )
        ledger = None
        if privacy := recipe.privacy:
            ledger = SiteRunLedger(request.home, registered.public.name, request.id, privacy.unit)
        key_store = self._key_store = SiteKeyStore(request) if recipe.aggregation.secure else None
        states = self._states = SiteStates(folder / "states")
        self._callback = PublishingCallback(recipe, allowlist, self._site, folder, states)
        self._runtime = make_runtime(
            recipe,
            {self._site: data},
            states,
            source,
            protections=make_protections(recipe, key_store=key_store, ledger=ledger),
            callback=self._callback,
        )
        if recipe.federation.baselines:
            baseline = SiteBaseline(self._runtime, data, folder, self._callback)
            self._runtime.add_step(baseline.compare)
        with recording() as warnings:
            self._runtime.warn_of_small_sites()
        self._warnings += warnings
        self._home, self._run = request.home, request.id
        self._task = recipe.of(data.group).task
        self._runtime.on_reply = self._record_names
        self._recorded_names: list[NamesSent] = []
        self._folder = folder
        self._dataset = request.dataset
        self._terms = _terms(policy, request.dataset)
        self._agreed: str | None = None
        self._threads = 1

    def can_answer(self, job: Job, policy: SitePolicy) -> bool:
        """Return True if this session can do a job, and False if a new session is needed.

        A new session is needed if the sites' agreement on labels and scaling has changed, because
        the raw rows are discarded once they are encoded. It is also needed if the owner has changed
        the dataset's demands, the columns that are not ids, or the files and addresses that runs
        may use.
        """
        terms = _terms(policy, self._dataset)
        return terms == self._terms and self._agreed in (None, job.agreed and job.agreed.digest)

    def warn_of_newer_data(self, policy: SitePolicy) -> None:
        """Have the next replies warn the submitter, if the dataset has been registered again."""
        current = policy.history_of(self._dataset).current
        warning = (
            f"Its owner has registered version {current} of its data. The run goes on with "
            f"version {self._version}, which it began with. Only a new run uses the new version."
        )
        self._version_warnings = [warning] if current != self._version else []

    def _record_names(self, step: StepSpec, reply: Reply) -> None:
        """Log the column and category names in a reply, unless the same ones are logged already."""
        names = NamesSent()
        if step.name == engine_step_spec(SiteAssessment.assess).name:
            names.add_subgroups(reply.fields["sums"].get("subgroups", {}))
        elif step.kind == "setup" or self._recipe.is_analysis:
            names.add(reply.fields, list(self._runtime.sites[self._site].rows.values()), self._task)
        if (names.columns or names.values) and names not in self._recorded_names:
            record_sent(self._home, "names", run=self._run, step=step.name, **asdict(names))
            self._recorded_names.append(names)

    def close(self) -> None:
        """Finish publishing the site's checkpoints and progress."""
        self._callback.finish()

    def step_kind(self, job: Job) -> StepKind:
        """Return the kind of a job's step, such as "train", from the site's copy of the recipe."""
        return self._runtime.find_step(job.step, self._site).spec.kind

    def answer(
        self, job: Job, blobs: dict[str, Path], callback: TrainingCallback | None = None
    ) -> Message:
        """Run a job's step, and return the message to upload to the coordinator.

        `blobs` holds the job's downloaded files, by digest.
        """
        runtime, kind = self._runtime, self.step_kind(job)
        if job.round > self._recipe.rounds:
            raise RunError(f"The approved run has no round {job.round}.")
        is_for_checks = kind in ("count", "protocol") or job.step in CHECK_STEPS
        if self._recipe.federation.checks_only and (job.agreed or not is_for_checks):
            raise RunError("The approved run only checks the data.")
        if self._recipe.federation.evaluates and kind not in ("count", "protocol", "evaluate"):
            raise RunError("The approved run only scores a model.")
        if job.agreed and self._agreed is None:
            with recording() as warnings:
                agreed = messages.load(blobs[job.agreed.digest])
                check_base_fits(self._recipe, agreed)
                if self._recipe.federation.evaluates:
                    warn_of_unfamiliar_rows(runtime.sites[self._site], self._task, agreed)
                runtime.setup(agreed)
            self._warnings += warnings
            self._agreed = job.agreed.digest
            self._threads = threads_per_rank(runtime)
        torch.set_num_threads(self._threads)
        shared, *own = (messages.load(blobs[blob.digest]) for blob in job.arguments)
        call = Call(job.step, job.round, job.number, shared, job.until)
        request = SiteRequest(self._site, job.base, job.committed, own[0] if own else {})
        request = self._callback.begin(job, kind, request, callback or TrainingCallback())
        require_state(self._states, request)
        if kind == "train" and self._recipe.privacy and self._key_store:
            # Fresh noise makes another update, which would be refused only after it had spent ε.
            self._key_store.require_first_sum(call_label(call.state_version, call.step))
        reply = runtime.answer(call, request)
        # The site's own model is saved after an evaluation too, so that a site that misses the end
        # of the run still has one.
        if runtime.own_model_used:
            save_personal_model(self._folder, runtime.own_model_used, job.round, runtime.agreed)
        metadata = reply.metadata[self._site]
        about_data = [*self._version_warnings, *(w.redacted or w.text for w in self._warnings)]
        if about_data:  # in every reply, because the coordinator may not use the first
            metadata["warnings"] = sendable([*about_data, *metadata.get("warnings", [])])
        if metadata["examples"] and kind == "train" and self._callback.publishes:
            trainer, version = runtime.trainer, call.state_version if metadata["saved"] else None
            self._callback.publish_trained(version, trainer.steps_taken, trainer.replica.read())
        return {"note": metadata, "fields": reply.fields, "fingerprint": self._fingerprint}


def read_site_data(recipe: Recipe, site: str, dataset: str) -> tuple[dict[str, SiteData], str]:
    """Return the site's data and its digest. Under torchrun, every rank but 0 calls this.

    `dataset` is a `RegisteredDataset` as JSON.
    """
    data, digest = read_dataset(RegisteredDataset.model_validate_json(dataset), recipe, site)
    return {site: data}, digest


def _terms(policy: SitePolicy, dataset: str) -> object:
    """Return the owner's decisions that a session applies once, when it is made."""
    registered = policy.datasets[dataset]
    return registered.demands, registered.columns.not_ids, policy.outside


def _require_same_data(path: Path, digest: str) -> None:
    """Record the data's digest the first time, and refuse any other digest later."""
    if not path.exists():
        disk.write_text(path, digest)
    elif path.read_text() != digest:
        raise RunError("Its data has changed since the run began. Restore it, or submit a new run.")
