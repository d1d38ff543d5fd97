"""A trained model's folder: write it, open it, predict with it and copy it."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeAlias

import pyarrow as pa
from safetensors import SafetensorError

from potluck.core import disk
from potluck.core.errors import InputError, abbreviate, import_extra, suggest
from potluck.core.formats import FORMAT, read_stored, refuse_newer_run
from potluck.core.run_warnings import warn
from potluck.core.usercode import copy_code, is_reference
from potluck.core.validation import validate
from potluck.core.weights import Weights
from potluck.data.conversations import ChatMessage
from potluck.data.readers import ReadSettings, read_in_memory, read_rows
from potluck.data.rows import Rows, normalize_name
from potluck.engine.recipes.parsing import parse_task
from potluck.engine.results.model_card import MODEL_CARD_FILE, ModelCardWriter
from potluck.engine.rounds.plan import RunPlan
from potluck.models.settings import ModelSettings
from potluck.tasks import TASKS
from potluck.tasks.base import CARD
from potluck.tasks.learner import Learner
from potluck.tasks.linear_probe import LinearProbeObjective
from potluck.tasks.network import SupervisedObjective
from potluck.tasks.preparation.preparation import Preparation
from potluck.tasks.preparation.settings import PrepareSettings
from potluck.tasks.segmentation.objective import SegmentationObjective
from potluck.tasks.text.generation import GenerationObjective
from potluck.tasks.trees.forest import Forest
from potluck.tasks.trees.learner import TreeLearner
from potluck.tasks.trees.xgboost_format import write_xgboost
from potluck.training.devices import find_device
from potluck.training.learner import TorchLearner, TrainingConfig, require_network

ModelSavers: TypeAlias = dict[str | None, Callable[[Weights, Path], None]]
"""For each group, the function that saves its model."""


def save_model(
    plan: RunPlan,
    weights: Weights,
    round: int,
    folder: Path,
    site: str | None = None,
    savers: ModelSavers | None = None,
) -> None:
    """Make a folder that holds all that is needed to use the model, wherever it is moved.

    With `site`, it is that site's own model. Otherwise it is the global model: its private tensors
    have their initial values, and with groups it holds no group's labels. `savers` is a cache for
    saving many sites' models in a row.
    """
    group = plan.groups.get(site, plan.recipe.group_of(site)) if site else None
    own = plan.of(group or next(iter(plan.recipe.groups), None))
    recipe = own.recipe
    savers = {} if savers is None else savers
    if group not in savers:
        savers[group] = plan.learner.for_group(group).model_saver()
    folder.mkdir()
    learner = plan.learner.for_site_model(site)
    (savers[group] if learner is plan.learner else learner.save)(weights, folder)
    disk.match_folder_mode(*folder.rglob("*.safetensors"))
    tables = recipe.tables()
    reading = {k: v for k, v in tables["data"].items() if k in ReadSettings.model_fields}
    for table, key, name in ((tables["task"], "kind", "task"), (reading, "opener", "opener")):
        if is_reference(reference := table.get(key, "")):
            table[key] = f"{name}/{copy_code(reference, recipe.data.root, folder / name)}"
    card = {
        "format": FORMAT,
        "round": round,
        "task": tables["task"],
        "model": tables.get("model", {}),
        "reading": reading,
        "agreed": {} if plan.recipe.groups and site is None else own.agreed,
    }
    if site is not None:
        card["site"] = site
    elif not plan.learner.has_global_model:
        card["partial"] = True
    if recipe.data.group:
        card["group"] = recipe.data.group
    if recipe.prepare:
        card["prepare"] = tables["prepare"]
        _describe_preparation(recipe.prepare, site, folder / "README.md")
    _write_card(card, folder)


def _describe_preparation(settings: PrepareSettings, site: str | None, readme: Path) -> None:
    """Add the recipe's `[prepare]` to a model's README, for those who use it without Potluck."""
    lines = [
        "\n## Preparation\n",
        "The model's rows were prepared first. `potluck predict` does the same to new rows.\n",
    ]
    for name, steps in settings.sites.items():
        if site in (None, name):
            lines += [f"- Only for rows from {name!r}: {line}" for line in steps.describe()]
    lines += [f"- {line}" for line in settings.describe()]
    with readme.open("a", encoding="utf-8") as file:
        file.write("\n".join(lines) + "\n")


def _write_card(card: Mapping[str, Any], folder: Path) -> None:
    (folder / CARD).write_text(json.dumps(card, indent=2) + "\n", encoding="utf-8")


@contextmanager
def _writing_new_folder(target: Path) -> Iterator[Path]:
    """Yield the path at which to make a folder, which becomes `target` once it is whole."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder. Give another.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with disk.replacing(target.resolve()) as draft:
            yield draft
    except OSError as error:
        raise InputError(f"Cannot write to {target}: {error}") from error


@dataclass(frozen=True)
class TrainedModel:
    """A model's folder, with its card: the JSON that says how the model is used."""

    folder: Path
    card: dict[str, Any]
    device: str = "auto"
    """The name of the device on which a network predicts."""
    rows_from: str | None = None
    """The site whose own `[prepare]` steps new rows need, if that is not the model's own site."""
    run: Path | None = None
    """The folder of the run that made the model, if the model was opened through it."""

    @classmethod
    def open(cls, path: Path, best: bool = False) -> Self:
        """Open a model's folder, or the last or the `best` model of a run's folder."""
        refuse_newer_run(path)
        folder = disk.find_folder(path / ("best" if best else "model"))
        if (path / CARD).exists():
            if best:
                raise InputError(f"{path} is one model, not a run. Leave out --best.")
            folder = path
        elif best and not folder.exists() and (path / "model").exists():
            raise InputError(f"{path} has no best model, as it had no validation rows.")
        elif not (folder / CARD).exists():
            raise InputError(f"{path} holds no trained model. Give the folder of a finished run.")
        card = read_stored(folder / CARD, "task", "model", "reading", "agreed")
        return cls(folder, card, run=None if folder == path else path)

    def on(self, device: str) -> Self:
        """Return the same model, to be used on this device. A device that fails is refused."""
        return replace(self, device=str(find_device(device)))

    @cached_property
    def learner(self) -> Learner:
        """The learner that the model's card describes."""
        kind = self.card["task"]["kind"]
        if kind not in TASKS and not is_reference(kind):
            raise InputError(
                f"{self.folder} was trained on objects passed from Python, so only that code can "
                "use it: model.load_state_dict(safetensors.torch.load_file(...))."
            )
        task = parse_task(self.card["task"], self.folder)
        model = validate(ModelSettings, self.card["model"], "model").pinned(self.card["agreed"])
        made = task.objective(self.card["agreed"], model, self.folder)
        config = TrainingConfig(device=self.device)
        return made if isinstance(made, Learner) else TorchLearner(made, config, {})

    @cached_property
    def loaded(self) -> Any:
        """The model as its learner reads it: a network, or an analysis's result."""
        try:
            return self.learner.load(self.folder)
        except (OSError, SafetensorError) as error:
            raise InputError(f"The model in {self.folder} is damaged: {error}") from error

    def for_rows_from(self, site: str | None) -> Self:
        """Return the model, set to prepare new rows as `site` prepared its own."""
        known = self.card.get("prepare", {}).get("sites", {})
        if site is not None and site not in known:
            raise InputError(f"prepare.sites had no steps for {site!r}. {suggest(site, known)}")
        return replace(self, rows_from=site)

    @cached_property
    def preparation(self) -> Preparation:
        """What is done to new rows before the model sees them."""
        if "prepare" not in self.card:
            return Preparation()
        settings = validate(PrepareSettings, self.card["prepare"], "prepare")
        site = self.rows_from or self.card.get("site")
        if site is None and settings.sites:
            warn(
                "These sites prepared their rows in ways of their own: "
                f"{abbreviate(list(settings.sites))}. If these rows come from one of them, name "
                "it with --rows-from."
            )
        return replace(Preparation.at(site, settings), for_prediction=True)

    def read(
        self, source: str | object, changes: Mapping[str, Any], verbatim: Sequence[str] = ()
    ) -> Rows:
        """Read a file as the training data was read, apart from `changes` to those settings.

        `source` may also be a table in memory, such as a DataFrame. `verbatim` names further
        columns to read as text.
        """
        reading = dict(self.card["reading"])
        verbatim = [*verbatim, *reading["verbatim"], *self.learner.verbatim_input_columns()]
        reading["verbatim"] = self.preparation.verbatim_columns(verbatim)
        if "opener" in reading:
            reading["opener"] = str(self.folder.resolve() / reading["opener"])
        headers = [reading.pop("columns", None)]
        if headers[0] and "columns" not in changes:  # the new file may lack the labels
            label = self.card["task"].get("label")  # a task of the user's may give it any type
            named = map(str, label if isinstance(label, list) else [label])
            labels = set(map(normalize_name, self.preparation.names_of(named)))
            headers += [[name for name in headers[0] if normalize_name(name) not in labels], None]
        attempts: list[dict[str, Any]] = [{"columns": columns} for columns in headers]
        if "name_pattern" in reading:  # new images may be named otherwise
            attempts.append({"name_pattern": None})
        failures = []
        for attempt in attempts:
            settings = validate(ReadSettings, {**reading, **attempt, **changes}, "data")
            try:
                if not isinstance(source, str):
                    return read_in_memory(source, settings)
                return read_rows(source, Path(), settings)
            except InputError as error:
                failures.append(error)
        raise failures[0]

    def predict(self, rows: Rows, masks: Path | None = None) -> pa.Table:
        """Return a row of predictions for each of these rows.

        A segmentation also writes its masks into the new folder `masks`, if that is given.
        """
        if not len(rows):
            raise InputError(f"{rows.origin} has no rows.")
        if masks is None:
            return self.learner.predict(self.loaded, self.preparation.apply(rows))
        if not (objective := self.segmentation):
            raise InputError(f"Only a segmentation writes a folder, and {self.folder} is none.")
        device = find_device(self.device)
        model = objective.place_network_on_device(self.loaded, device)
        with _writing_new_folder(masks) as draft:
            draft.mkdir()
            return objective.segment(model, self.preparation.apply(rows), device, draft)

    @property
    def segmentation(self) -> SegmentationObjective | None:
        """The model's objective if it predicts masks, and otherwise None."""
        objective = self.learner.objective if isinstance(self.learner, TorchLearner) else None
        return objective if isinstance(objective, SegmentationObjective) else None

    @property
    def writer(self) -> Callable[[list[ChatMessage], Callable[[str], None]], str]:
        """A function that writes a conversation's next message, and shows it piece by piece."""
        objective = self.learner.objective if isinstance(self.learner, TorchLearner) else None
        if not isinstance(objective, GenerationObjective):
            raise InputError(f"The model in {self.folder} writes no text. Use potluck predict.")
        model = objective.place_network_on_device(self.loaded, find_device(self.device))
        return partial(objective.reply, model)

    def export(self, target: Path, merge: bool = False, format: str = "potluck") -> None:
        """Write the model to a new folder, as a copy or in another library's `format`.

        With `merge`, fold its adapter into its base. Every export gets a model card.
        """
        if merge and "lora" not in self.card["model"]:
            raise InputError(f"{self.folder} has no adapter to merge. Leave out --merge.")
        with _writing_new_folder(target) as draft:
            if format == "xgboost":
                self._write_xgboost(draft)
            elif format == "onnx":
                self._write_onnx(draft)
            elif merge:
                self._write_merged(draft)
            else:
                shutil.copytree(self.folder, draft)
            disk.match_folder_mode(*draft.rglob("*.safetensors"))
            if (self.folder / MODEL_CARD_FILE).exists():  # this model is itself an export
                shutil.copy(self.folder / MODEL_CARD_FILE, draft)
            else:
                ModelCardWriter(self.card, self.run).write(draft)

    def _write_xgboost(self, folder: Path) -> None:
        if not isinstance(self.learner, TreeLearner):
            raise InputError(
                f'--format xgboost is for model.name = "trees", and {self.folder} holds another '
                "kind of model. Leave out --format."
            )
        folder.mkdir()
        write_xgboost(self.learner, self.loaded, folder)

    def _write_onnx(self, folder: Path) -> None:
        is_trees = isinstance(self.learner, TreeLearner)
        objective = self.learner.objective if isinstance(self.learner, TorchLearner) else None
        if not is_trees and type(objective) not in (SupervisedObjective, LinearProbeObjective):
            raise InputError(
                "--format onnx is for a classification or a regression on a table or on images, "
                f"and {self.folder} holds another kind of model. Leave out --format."
            )
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime reports to its maker
        for library in ("onnx", "onnxruntime", "onnxscript"):
            import_extra(library, "onnx")
        from potluck.tasks.onnx.writer import write_onnx

        folder.mkdir()
        model = Forest.from_weights(self.loaded) if is_trees else self.loaded
        write_onnx(model, self.card["agreed"], self.preparation, folder)

    def _write_merged(self, folder: Path) -> None:
        folder.mkdir()
        objective = require_network(self.learner, "--merge").objective
        objective.save(objective.merge_adapter_weights(objective.load(self.folder)), folder)
        for name in {"task", "opener"} & {path.name for path in self.folder.iterdir()}:
            shutil.copytree(self.folder / name, folder / name)
        of_base = ("lora", "quantize", "revision", "base_sha256")
        model = {key: value for key, value in self.card["model"].items() if key not in of_base}
        _write_card(self.card | {"model": model}, folder)
