"""Publish a run's global checkpoints, and start a run from one."""

import logging
from functools import partial

from potluck.core.errors import InputError
from potluck.core.strategy import State
from potluck.engine.checkpoints import Checkpoints
from potluck.engine.hub.contents import find_start, published_state, write_global
from potluck.engine.hub.publisher import Publisher
from potluck.engine.hub.repositories import InFolder, NoRepository, Unavailable, open_repository
from potluck.engine.hub.settings import HubSettings
from potluck.engine.hub.tags import Tag
from potluck.engine.plan import Plan
from potluck.engine.runfolder import RunFolder

log = logging.getLogger(__name__)


class Publishing:
    def __init__(
        self, settings: HubSettings, plan: Plan, folder: RunFolder, checkpoints: Checkpoints
    ) -> None:
        self._settings = settings
        self._plan = plan
        self._checkpoints = checkpoints
        self._repository = (
            open_repository(settings.repo, plan.recipe.data.root)
            if settings.repo
            else InFolder(folder.path / "hub")
        )
        self._publisher = Publisher(self._repository, folder.private / "outbox", settings.run)
        self._last_staged = folder.private / "published"

    def start(self, fresh: State) -> tuple[int, State]:
        """The rounds that count as done when a new run begins, and its state."""
        settings, recipe, done, state = self._settings, self._plan.recipe, 0, fresh
        if settings.start:
            repository, tag = find_start(settings.start, settings.run, recipe.data.root)
            if tag.epoch >= recipe.rounds:
                raise InputError(
                    f"hub.start is at round {tag.epoch}, and rounds is {recipe.rounds}. "
                    "Raise rounds: it counts those that are done."
                )
            done, state = tag.epoch, published_state(self._plan, fresh, repository, tag)
            log.info("The run goes on from %s of %s.", tag, repository.address)
        self._refuse_to_overwrite(done)
        return done, state

    def committed(self, round: int) -> None:
        if not self._settings.due(round, self._plan.recipe.rounds):
            return
        tag = Tag(self._settings.run, round)
        where = f"{self._repository.address}@{tag}"
        if self._last_staged.exists() and self._last_staged.read_text() == where:
            return
        state, _ = self._checkpoints.load(round)
        self._publisher.publish(tag, partial(write_global, self._plan, state, round))
        self._last_staged.write_text(where)

    def finish(self) -> None:
        self._publisher.finish()

    def _refuse_to_overwrite(self, done: int) -> None:
        try:
            tags = self._repository.tags(self._settings.run)
        except (NoRepository, Unavailable):  # publishing reports an outage, and outlasts it
            return
        if tags and tags[-1].epoch > done:
            raise InputError(
                f"{self._repository.address} already holds {tags[-1]}. Give this run another name "
                "with hub.run, or go on from there with hub.start."
            )
