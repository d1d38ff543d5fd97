"""A site's dataset that is registered as a function, which returns a torch Dataset."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from potluck.core.errors import InputError
from potluck.data.settings import DataSettings
from potluck.data.sites import SiteData
from potluck.data.torch_examples import DatasetExamples
from potluck.engine.sites.torch_sites import (
    fingerprint_dataset,
    hash_values,
    load_dataset,
    make_dataset_site,
)
from potluck.network.protocol import Dataset, DatasetPart, validate_input
from potluck.network.site.policy import RegisteredDataset
from potluck.tasks.base import Task
from potluck.tasks.module_task import ModuleTask


def describe_functions(
    name: str,
    sources: dict[DatasetPart, str],
    description: str,
    reading: Mapping[str, Any],
    chooses_columns: bool,
) -> RegisteredDataset:
    """Call the owner's functions, so that a mistake shows now, and return the dataset to register.

    `reading` and `chooses_columns` say whether the owner has given settings that only files take.
    """
    if reading or chooses_columns:
        raise InputError(
            "Settings for reading, --keep and --drop are for files. Have your function return only "
            "what you offer. If the dataset was a file before, remove it first."
        )
    if len(set(sources.values())) < len(sources):
        raise InputError(f"Two parts of {name!r} are the same function. Test on other rows.")
    digest = _digest({part: load_dataset(source, Path()) for part, source in sources.items()})
    parts: dict[str, Any] = {part: {} for part in sources}
    public = validate_input(Dataset, name=name, description=description, parts=parts, opener=True)
    return RegisteredDataset(public=public, sources=sources, reading={}, digest=digest)


def read_functions(
    sources: Mapping[DatasetPart, str], task: Task, data: DataSettings, seed: int, site: str
) -> tuple[SiteData, str]:
    """Return the site's splits, and a digest of what the owner's functions returned."""
    if not isinstance(task, ModuleTask):
        raise InputError(
            "This site's data is a torch dataset, which only a run with its own module can use. "
            "Submit that module with potluck.Client.submit."
        )
    if data.limit or data.group:
        raise InputError("data.limit and data.group are for files, and not for torch datasets.")
    collate_fn = task.own_code().collate_fn
    parts = {str(part): load_dataset(own, Path(), collate_fn) for part, own in sources.items()}
    return make_dataset_site(parts, data, seed, site), _digest(parts)


def _digest(parts: Mapping[Any, DatasetExamples]) -> str:
    # A fingerprint's last word leaves out what an augmentation changes at random.
    return hash_values(sorted((k, fingerprint_dataset(v).split()[-1]) for k, v in parts.items()))
