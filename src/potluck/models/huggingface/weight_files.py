"""Find the files that hold a Hugging Face model's weights, and take a digest of the weights."""

import hashlib
import json
from functools import cache
from pathlib import Path

import torch
from safetensors import safe_open

from potluck.core.errors import import_extra

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


def find_file(source: str, name: str, revision: str | None) -> Path:
    """Return the path of a file in a model's folder. A Hub model's is downloaded if need be."""
    hub = import_extra("transformers.utils.hub", "text")
    if not (path := hub.cached_file(source, name, revision=revision)):
        raise FileNotFoundError(f"It has no {name}.")
    return Path(path)


def find_commit(source: str, revision: str | None) -> str | None:
    """Return the commit that a revision of a Hub model stands for now, or None for a folder."""
    if Path(source).is_dir():
        return None
    # The Hub's cache keeps each commit's files in a folder with the commit's name.
    return find_file(source, CONFIG_FILE, revision).parent.name


def weights_digest(source: str, revision: str | None) -> str:
    """Return the SHA-256 digest of a model's tensors. A Hub model is downloaded if need be.

    The digest does not depend on how the tensors are divided among files.
    """
    files = _weight_files(source, revision)
    return _digest(*((file, file.stat().st_size, file.stat().st_mtime_ns) for file in files))


def _weight_files(source: str, revision: str | None) -> list[Path]:
    hub = import_extra("transformers.utils.hub", "text")
    if whole := hub.cached_file(
        source, WEIGHTS_FILE, revision=revision, _raise_exceptions_for_missing_entries=False
    ):
        return [Path(whole)]
    index = hub.cached_file(source, "model.safetensors.index.json", revision=revision)
    return list(map(Path, hub.get_checkpoint_shard_files(source, index, revision=revision)[0]))


@cache  # a coordinator builds the model again for each save
def _digest(*files: tuple[Path, int, int]) -> str:
    """Take the digest of files that are given with their size and the time of their last change."""
    tensors = {}
    for path, _, _ in files:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 - the file is no mapping
                tensor = file.get_tensor(name)
                values = hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data)
                tensors[name] = [str(tensor.dtype), list(tensor.shape), values.hexdigest()]
    return hashlib.sha256(json.dumps(tensors, sort_keys=True).encode()).hexdigest()
