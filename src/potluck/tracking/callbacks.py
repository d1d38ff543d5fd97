"""Sending a run's checkpoints and metrics to the services that its recipe names."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

from potluck.core.strategy import State
from potluck.engine.results.run_folder import RunFolder
from potluck.engine.rounds.checkpoints import Checkpoints
from potluck.engine.rounds.coordinator import Progress
from potluck.engine.rounds.journal import RoundRecord
from potluck.engine.rounds.plan import RunPlan
from potluck.tracking.hub.global_publisher import GlobalPublisher
from potluck.tracking.trackers import (
    MAX_TRACKED_SITES,
    MetricsForwarder,
    MetricsTracker,
    TensorBoardTracker,
)
from potluck.tracking.wandb_runs import WandbTracker

_SHARED_TABLES = ("seed", "rounds", "local", "strategy", "compression", "aggregation", "privacy")


class RunCallbacks:
    """Passes each committed (finished and saved) round to the checkpoint publisher and trackers.

    Use it as a context manager, which waits for the last uploads when it ends.

    `may("download")` returns whether the data's owners currently allow the model to be published,
    and `may("metrics")` does the same for the metrics. `waiting` returns a context manager that is
    entered around every long wait for a service. A coordinator uses it to let other runs compute
    meanwhile.
    """

    def __init__(
        self,
        plan: RunPlan,
        folder: RunFolder,
        checkpoints: Checkpoints,
        name: str,
        may: Callable[[Literal["download", "metrics"]], bool] = lambda right: True,
        waiting: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        recipe = plan.recipe
        self._checkpoints = checkpoints
        self._may = may
        self._waiting = waiting
        # The folder is hidden so that `potluck pull` never downloads it, because the W&B client
        # logs facts about this machine there.
        work_folder = folder.private / ".outlets"
        if recipe.hub or recipe.tracking.wandb:
            work_folder.mkdir(exist_ok=True)
        self._publisher = recipe.hub and GlobalPublisher(
            recipe.hub, plan, checkpoints, folder.path / "hub", work_folder, lambda: may("download")
        )
        trackers: list[MetricsTracker] = []
        if recipe.tracking.tensorboard:
            trackers.append(TensorBoardTracker(folder.path / "tensorboard"))
        if project := recipe.tracking.wandb:
            tables = {k: v for k, v in recipe.tables().items() if k in _SHARED_TABLES}
            trackers.append(WandbTracker(project, work_folder, name, _hide_local_paths(tables)))
        metrics = folder.path / "metrics.jsonl"
        with_sites = len(plan.counts) <= MAX_TRACKED_SITES
        self._forwarders = [MetricsForwarder(tracker, metrics, with_sites) for tracker in trackers]

    def start(self, fresh: State) -> tuple[int, State]:
        """Return the number of rounds already done and the state from which a new run starts.

        They come from the checkpoint that `hub.start` names. Without one, they are 0 and `fresh`,
        the strategy's initial state.
        """
        with self._waiting():
            return self._publisher.start(fresh) if self._publisher else (0, fresh)

    def wrap_progress(self, progress: Progress) -> Progress:
        """Return a `Progress` that runs these callbacks after each round, and then `progress`."""

        @contextmanager
        def progress_with_callbacks(
            title: str, done: int, total: int | None
        ) -> Iterator[Callable[[RoundRecord], None]]:
            def advance(record: RoundRecord) -> None:
                self._committed(record["round"])
                show(record)

            if done:  # the last command may have ended between a commit and its callbacks
                self._committed(done)
            with progress(title, done, total) as show:
                yield advance

        return progress_with_callbacks

    def __enter__(self) -> "RunCallbacks":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._waiting():
            for forwarder in self._forwarders:
                forwarder.finish()
            if self._publisher and error is None:
                self._publisher.finish()

    def _committed(self, round: int) -> None:
        if self._publisher:
            self._publisher.committed(round)
        if self._forwarders and self._may("metrics"):
            self._checkpoints.wait()
            for forwarder in self._forwarders:
                forwarder.committed(round)


def _hide_local_paths(setting: Any) -> Any:
    """Shorten every path in a setting to its last part, to hide this machine's folder names."""
    if isinstance(setting, dict):
        return {key: _hide_local_paths(value) for key, value in setting.items()}
    if isinstance(setting, list):
        return list(map(_hide_local_paths, setting))
    return Path(setting).name if isinstance(setting, str) else setting
