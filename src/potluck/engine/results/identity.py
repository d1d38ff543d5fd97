"""A run's identity: what makes two commands the same run, even after a move or an upgrade.

It holds no path, and it distinguishes the settings that the user wrote from those that were
defaults. So a later Potluck, with more keys or with other defaults, still recognises a run that an
earlier one began.
"""

import json
import platform
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import torch
from pydantic import BaseModel, Field

from potluck.core.code_digest import code_digest
from potluck.core.settings import Settings
from potluck.core.usercode import digests_of, is_built_in, is_reference
from potluck.engine.recipes.hub_settings import HubSettings
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.sites.torch_sites import hash_values
from potluck.tasks.module_task import ModuleTask, OwnCode

Key: TypeAlias = tuple[str, ...]

# These may change between two commands of one run. Data is known by its values, not its paths.
_CHANGEABLE_KEYS = {
    "": ("device", "threads", "cohort_path", "federation", "tracking"),
    "data": ("root", "path", "sites", "test", "dataset"),
    "evaluate": (
        "every",
        "rounds",
        "batch_size",
        "report",
        "groups",
        "folds",
        "importance",
        "threshold",
        "by",
    ),
    "hub": ("repo", "run", "every", "peers"),
    "personal": ("finetune",),
    "privacy": ("budget",),
}
_ONCE_IGNORED = (
    *("label", "kto_tag", "tools", "functions", "history", "chosen", "rejected"),
    *("tool_calls", "function_call", "refusal", "reasoning_content", "reasoning", "thinking"),
    *("weight", "loss", "train", "training"),
    *("loss_mask", "loss_scale", "mask", "train_detail", "images", "audio"),
)
"""The columns and fields of conversations that Potluck left out before it had `task.ignore`."""
_OBJECT_DESCRIPTION = re.compile(r"<(.*) [0-9a-f]{8}>")
"""What `describe_callable` makes of an object from Python."""


class _SettingChange(NamedTuple):
    """A setting that differs between two commands."""

    key: Key
    before: Any
    current: Any
    written: bool
    """Whether either command gave the key a value."""


class RunIdentity(BaseModel):
    """The settings, data and code that decide a run's result."""

    settings: dict[str, Any]
    """The recipe's tables, without the keys that may change. A key that is unset is None."""
    written: dict[str, Any]
    """The keys that the user wrote, as nested tables with True for each value."""
    data: dict[str, str]
    """A fingerprint of each source, in their order."""
    code: list[tuple[str, str]]
    """The name and digest of each of the user's files."""
    interpreter: str
    """The Python and PyTorch versions, which affect the digests of objects passed from Python."""
    objects: dict[str, str] = Field(default_factory=dict)
    """A digest of the code of each object that was passed from Python, such as "the strategy"."""
    outside_values: dict[str, str] = Field(default_factory=dict)
    """The same digests, with the values of the global variables that the code reads."""
    first_weights: dict[str, str] = Field(default_factory=dict)
    """Digests of the "trained" and the "frozen" tensors of a module that was passed from Python."""

    @classmethod
    def of(cls, recipe: Recipe, fingerprints: Mapping[str, str]) -> Self:
        """Return the identity of a recipe's run on sources with these fingerprints."""
        return cls(
            settings=_identifying_settings(recipe),
            written=_written_keys(recipe.written),
            data=dict(fingerprints),
            code=sorted((Path(file).name, digest) for file, digest in code_digests(recipe).items()),
            interpreter=f"python {platform.python_version()}, torch {torch.__version__}",
            objects=_object_digests(recipe, with_outside_values=False),
            outside_values=_object_digests(recipe, with_outside_values=True),
            first_weights=_first_weight_digests(recipe),
        )

    def changed_defaults(self, current: "RunIdentity") -> dict[Key, Any]:
        """Return this run's values for the keys that nobody wrote and whose default has changed."""
        changes = list(self._changes(current))
        if any(change.written for change in changes if change.key != ("rounds",)):
            return {}  # it is another run, whose defaults follow from what was written
        kept = {
            change.key: change.before
            for change in changes
            if not change.written and not _object_name(change.before)
        }
        # Reading more of the conversations would change the samples, and the held-out rows too.
        return kept | {key: list(_ONCE_IGNORED) for key in self._missing_ignore_keys()}

    def _missing_ignore_keys(self) -> list[Key]:
        """Return the key `task.ignore` of each task on conversations that began without it."""
        groups = self.settings.get("groups") or {}
        tables = {(): self.settings} | {("groups", name): own for name, own in groups.items()}
        return [
            (*at, "task", "ignore")
            for at, own in tables.items()
            if (task := own.get("task") or {}).get("kind") in ("chat", "preference")
            and "ignore" not in task
        ]

    def difference(self, current: "RunIdentity") -> str | None:
        """Return a clause that says why `current` is a different run, or None if it is the same."""
        for key, before, value, _ in sorted(self._changes(current), key=lambda c: not c.written):
            if key != ("rounds",):
                return f"{'.'.join(key)} was {_shown(before)} and is now {_shown(value)}"
            if current.settings["privacy"]:
                return "the number of rounds that share its ε has changed"
        if list(self.data) != list(current.data):
            return "the list of sources has changed"
        for source, digests in self.data.items():  # an augmented dataset has two digests
            if not set(digests.split(" ")) & set(current.data[source].split(" ")):
                return f"the data of {source} has changed"
        if files := set(self.code) ^ set(current.code):
            return f"the code in {min(files)[0]} has changed"
        for part, digest in self.objects.items():
            if self.interpreter == current.interpreter and current.objects.get(part) != digest:
                return f"the code of {part} has changed"
        if self._starts_otherwise(current, "frozen"):
            return "the module's frozen weights have changed"
        return None

    def possible_difference(self, current: "RunIdentity") -> str | None:
        """Return a clause that names a change which need not make `current` a different run.

        An unchanged script may have other random weights each time, or read the time from a global.
        """
        if self._starts_otherwise(current, "trained"):
            return "the module's first weights have changed"
        for part, digest in self.outside_values.items():
            if (
                self.interpreter == current.interpreter
                and current.outside_values.get(part) != digest
            ):
                return f"a variable that {part} reads has changed"
        return None

    def _starts_otherwise(self, current: "RunIdentity", kind: str) -> bool:
        """Return whether `current` has a module whose tensors of this kind start differently."""
        digests = [own.first_weights.get(kind) for own in (self, current)]
        return None not in digests and digests[0] != digests[1]

    def _changes(self, current: "RunIdentity") -> Iterator[_SettingChange]:
        upgraded = self.interpreter != current.interpreter
        for key, before, value, is_new in _differences(self.settings, current.settings):
            written = _is_written(self.written, key) or _is_written(current.written, key)
            if is_new and not written:  # a later Potluck's key, at its default
                continue
            name = _object_name(before)
            if upgraded and name and name == _object_name(value):  # only its digest has changed
                continue
            yield _SettingChange(key, before, value, written)


def code_digests(recipe: Recipe) -> dict[str, str]:
    """Return a digest of each file of the user's code that the recipe names, and of its imports."""
    digests: dict[str, str] = {}
    for own in (recipe, *map(recipe.of, recipe.groups)):
        named: list[object] = [own.model.name, own.strategy.name, own.task.kind, own.data.opener]
        named += [own.local.optimizer, own.local.scheduler]
        for reference in (*named, *own.evaluate.metrics.values()):
            if isinstance(reference, str) and is_reference(reference):
                digests |= digests_of(reference, own.data.root)
    return digests


def _object_digests(recipe: Recipe, *, with_outside_values: bool) -> dict[str, str]:
    """Return a digest of the code of each object that was passed from Python, by its role."""
    strategy, task = recipe.strategy, recipe.task
    code = _code_from_python(recipe)
    objects: dict[str, object] = {
        "the strategy": None if is_reference(strategy.name) else type(strategy),
        "the task": None if is_reference(task.kind) or code else type(task),
        "the optimiser": recipe.local.optimizer,
        "the scheduler": recipe.local.scheduler,
        "the metrics": tuple(filter(callable, recipe.evaluate.metrics.values())),
    }
    if code:
        objects |= {
            "the module": tuple(code.models.values()),
            "the loss": code.loss,
            "the train function": code.train,
            "the evaluate function": code.evaluate,
            "collate_fn": code.collate_fn,
        }
    # Potluck's own classes are known by their settings, and may be renamed.
    for part, own in (("the strategy", strategy), ("the task", task)):
        if is_built_in(own):
            objects[part] = None
    return {
        part: code_digest(
            None if isinstance(thing, str) else thing, with_outside_values=with_outside_values
        )
        for part, thing in objects.items()
    }


def _code_from_python(recipe: Recipe) -> OwnCode | None:
    task = recipe.task
    return task.own_code() if isinstance(task, ModuleTask) and not is_reference(task.kind) else None


def _first_weight_digests(recipe: Recipe) -> dict[str, str]:
    """Return digests of the tensors of a module from Python. Checkpoints lack the frozen ones."""
    if not (code := _code_from_python(recipe)):
        return {}
    tensors: dict[str, list[torch.Tensor]] = {"trained": [], "frozen": []}
    for module in code.models.values():
        if isinstance(module, torch.nn.Module):
            for tensor in module.state_dict(keep_vars=True).values():
                is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
                tensors["frozen" if is_frozen else "trained"].append(tensor)
    return {kind: hash_values(own) for kind, own in tensors.items()}


def _identifying_settings(recipe: Recipe) -> dict[str, Any]:
    recipe = recipe.model_copy(update={"hub": recipe.hub or HubSettings()})
    tables = recipe.model_dump(mode="json", exclude={"task"} if recipe.groups else None)
    for own in (tables, *tables["groups"].values()):
        own.pop("sites", None)
        if not isinstance(own["data"]["validation"], float):
            own["data"]["validation"] = "a source"
        for name, keys in _CHANGEABLE_KEYS.items():
            table = (own.get(name) or {}) if name else own
            for key in keys:
                table.pop(key, None)
    if recipe.model.init_sha256:
        del tables["model"]["init"]
    return dict(_without_code_folders(tables))


def _without_code_folders(value: Any) -> Any:
    """Shorten each `folder/file.py:Name` to `file.py:Name`, since code is known by its text."""
    if isinstance(value, dict):
        return {key: _without_code_folders(item) for key, item in value.items()}
    return Path(value).name if isinstance(value, str) and is_reference(value) else value


def _written_keys(written: Any) -> Any:
    if isinstance(written, Settings):
        return dict.fromkeys(sorted(written.model_fields_set), True)
    if isinstance(written, Mapping):
        return {str(key): _written_keys(item) for key, item in written.items()}
    return True


def _is_written(written: Any, key: Key) -> bool:
    for part in key:
        if not isinstance(written, dict):
            break
        written = written.get(part)
    return written is not None


def _differences(before: Any, current: Any, key: Key = ()) -> Iterator[tuple[Key, Any, Any, bool]]:
    """Yield each key whose values differ, the two values, and whether `before` lacks the key."""
    for name in before | current:
        old, new = before.get(name), current.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, (*key, name))
        elif old != new:
            yield (*key, name), old, new, name not in before


def _object_name(value: Any) -> str | None:
    found = isinstance(value, str) and _OBJECT_DESCRIPTION.fullmatch(value)
    return found[1] if found else None


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{json.dumps(value):.80}"
