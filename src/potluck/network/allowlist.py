"""The base models, files and addresses that a machine's owner lets runs use."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from potluck.core.errors import InputError

if TYPE_CHECKING:  # PyTorch is loaded only when a run's recipe is read
    from potluck.engine.recipes.recipe import Recipe

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class ResourceAllowlist:
    """What a machine's owner lets runs use, besides datasets."""

    models: Mapping[str, Path | None]
    """Base models by name: a folder, or None for one that may be downloaded from the Hub."""
    outside: Mapping[str, Path | None]
    """The other files and addresses that runs may use.

    A file's name maps to its path. An address, such as that of a judge model or a repository, maps
    to None.
    """
    site: str | None = None
    """The name of the site on this machine, or None at the coordinator."""

    def check(self, recipe: "Recipe") -> dict[str, Path | None]:
        """Return every resource that a recipe would use here, with its path if it has one.

        A resource that is not allowed raises an InputError that says how to allow it.
        """
        from potluck.models.settings import is_base_model

        resources, model = {}, recipe.model.name
        command = "potluck site add" if self.site else "potluck serve"
        if is_base_model(model):
            if not _HUB_ID.fullmatch(model):
                raise InputError(f"The base model {model!r} is a path, which a run cannot name.")
            if model not in self.models:
                raise InputError(
                    f"The base model {model!r} is not registered here. Add it with `{command} "
                    f"--model {model}=FOLDER`, or without =FOLDER to let it be downloaded."
                )
            resources[model] = self.models[model]
        if init := recipe.model.init:
            if not (_HUB_ID.fullmatch(init) and self.models.get(init)):
                raise InputError(
                    f"The run starts from the model {init!r}, which is not registered here. "
                    f"Add it with `{command} --model {init}=FOLDER`."
                )
            resources[init] = self.models[init]
        for resource in self._external_resources(recipe):
            if resource not in self.outside:
                form = "URL" if "://" in resource else "NAME=FILE"
                raise InputError(
                    f"The run would use {resource!r}. Allow it with `{command} --outside {form}`."
                )
            resources[resource] = self.outside[resource]
        return resources

    def _external_resources(self, recipe: "Recipe") -> list[str]:
        """Return the files and addresses that a recipe would use on this machine."""
        if self.site is None:
            file = recipe.contributions and recipe.contributions.held_out
            if file and file != Path(file).name:
                raise InputError("contributions.held_out is a path, which a run cannot name.")
            files = recipe.strategy.strategy_traits().coordinator_files
            if paths := [path for path in files if path != Path(path).name]:
                raise InputError(f"The strategy's {paths[0]!r} is a path, which a run cannot name.")
            return [*service_addresses(recipe), *([file] if file else []), *files]
        peer_repository = recipe.hub and recipe.hub.peer_address(self.site)
        task = recipe.of(recipe.group_of(self.site)).task
        return [
            *task.task_traits().external_addresses,
            *([peer_repository] if peer_repository else []),
        ]


def parse_models(assignments: list[str]) -> dict[str, Path | None]:
    """Parse --model options: `NAME=FOLDER` registers a private model, `NAME` allows a Hub one."""
    models: dict[str, Path | None] = {}
    for assignment in assignments:
        name, _, folder = assignment.partition("=")
        if not _HUB_ID.fullmatch(name):
            raise InputError(f"--model takes NAME=FOLDER or a Hub id, not {assignment!r}.")
        if folder and not Path(folder).expanduser().is_dir():
            raise InputError(f"--model {name}: {folder} is not a folder.")
        models[name] = Path(folder).expanduser().resolve() if folder else None
    return models


def parse_outside(assignments: list[str]) -> dict[str, Path | None]:
    """Parse --outside options: a URL allows that address, and `NAME=FILE` allows that file."""
    outside: dict[str, Path | None] = {}
    for assignment in assignments:
        name, _, file = assignment.partition("=")
        if "://" in name:
            outside[assignment] = None
        elif name == Path(name).name and name.strip(".") and Path(file).expanduser().is_file():
            outside[name] = Path(file).expanduser().resolve()
        else:
            raise InputError(f"--outside takes a URL, or NAME=FILE of a real file: {assignment!r}.")
    return outside


def service_addresses(recipe: "Recipe") -> list[str]:
    """Return the Hub and Weights & Biases addresses that the coordinator would use for a run.

    The coordinator would use them with the accounts of the person who runs it.
    """
    addresses = [
        *(recipe.hub.addresses.values() if recipe.hub else ()),
        recipe.tracking.wandb_address,
    ]
    return [address for address in dict.fromkeys(addresses) if address]
