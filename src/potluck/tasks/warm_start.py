"""Start a network from the tensors that an earlier run saved, as `model.init` asks."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load
from torch import nn

from potluck.core import disk
from potluck.core.errors import InputError, abbreviate
from potluck.core.formats import read_stored, refuse_newer_run
from potluck.core.setup import Agreement
from potluck.core.usercode import is_reference
from potluck.data.readers.quantities import DATE
from potluck.data.rows import normalize_name
from potluck.models.spec import NETWORK_FILE
from potluck.tasks.base import CARD
from potluck.tasks.inputs import ModelInputs, agreed_inputs
from potluck.tasks.learner import MODEL_FILE
from potluck.tasks.tabular.cells import cell_key
from potluck.tasks.tabular.yes_no import with_other_spellings
from potluck.tasks.targets import Target, agreed_target

_PRETRAINED_FILES = ("config.json", "adapter_config.json")


class WarmStart:
    """The earlier model that `model.init` names: a run's last model, or a model's folder."""

    def __init__(self, init: str, root: Path) -> None:
        self._init = init
        path = root / Path(init).expanduser()
        self._folder = path if (path / CARD).exists() else disk.find_folder(path / "model")
        self._network = Path(init) / self._folder.relative_to(path) / NETWORK_FILE
        refuse_newer_run(path)
        is_pretrained = any((self._folder / name).exists() for name in _PRETRAINED_FILES)
        if is_pretrained or not (self._folder / NETWORK_FILE).exists():
            raise InputError(
                f"model.init: {path} holds no network for tables or images that is built in or "
                "your own. Give the folder of a finished run. A Hugging Face model's folder goes "
                'in model.name, as in "RUN/model".'
            )
        try:
            card = read_stored(self._folder / CARD)
            self._settings, self._agreed = dict(card["model"]), dict(card["agreed"])
            self._read_agreement()
            stored = (self._folder / MODEL_FILE).read_bytes()
            self._tensors, self._digest = load(stored), hashlib.sha256(stored).hexdigest()
        except (OSError, LookupError, TypeError, ValueError, SafetensorError) as error:
            raise InputError(f"model.init: {self._folder} is damaged: {error!r}") from error

    def _read_agreement(self) -> None:
        if "grid" in self._agreed:
            raise InputError(f"model.init: {self._init} is a segmentation, and this task is not.")
        self._inputs = agreed_inputs(self._agreed["inputs"])

    def _describe_data(self) -> str:
        """Say what data the earlier model takes, for a message."""
        return _describe_inputs(self._inputs)

    def complete(self, given: Mapping[str, Any], predicts: bool) -> dict[str, Any]:
        """Return the recipe's `[model]` table with the defaults that follow from the earlier model.

        `predicts` says that the new task has labels, and so needs a head if the earlier model is an
        encoder.
        """
        defaults: dict[str, Any] = {"init_sha256": self._digest}
        if "name" not in given:
            defaults |= {k: v for k, v in self._settings.items() if k in ("name", "hidden", "args")}
            if is_reference(name := defaults["name"]):
                defaults["name"] = f"{self._network.as_posix()}:{name.rpartition(':')[2]}"
        headless = "target" not in self._agreed or "head" in self._settings
        if predicts and (headless or given.get("freeze")):
            defaults["head"] = []
        return defaults | dict(given)

    def keep_preparation(self, agreed: Agreement, keeps_last_layer: bool) -> Agreement:
        """Return what the sites agreed, but with the earlier model's scaling and categories.

        The earlier weights fit only those. The scaling of a regression's labels is kept too, if
        this run `keeps_last_layer`. Data with other columns is left for `check_compatible`.
        """
        kept = dict(agreed)
        earlier, own = self._agreed["inputs"], agreed.get("inputs", {})
        if earlier["kind"] == own.get("kind") == "table" and _fits(earlier, own):
            features = earlier["features"]
            left_out = {
                k: v
                for k, v in own["left_out"].items()
                if normalize_name(k) not in _by_name(features)
            }
            notes = [*own["notes"], *_new_category_notes(earlier, own)]
            kept["inputs"] = own | {"features": features, "left_out": left_out, "notes": notes}
        if "intensity" in earlier and own.get("intensity", {}).get("rule") == "shared":
            kept["inputs"] = own | {"intensity": earlier["intensity"]}
        earlier, own = self._agreed.get("target", {}), agreed.get("target", {})
        is_regression = earlier.get("kind") == own.get("kind") == "values"
        if (
            keeps_last_layer
            and is_regression
            and agreed_target(earlier).names == agreed_target(own).names
        ):
            kept["target"] = own | {"columns": earlier["columns"]}
        return kept

    def check_compatible(
        self, digest: str | None, inputs: ModelInputs, target: Target | None
    ) -> None:
        """Raise an error unless the earlier model suits this run.

        Its weights must have the SHA-256 `digest`, if one is given, and it must take the same
        `inputs`. Pass `target` only if this run reuses the earlier model's last layer, which must
        then predict the same target.
        """
        self.check_digest(digest)
        if inputs.signature() != self._inputs.signature():
            raise InputError(
                f"model.init: {self._init} was trained on other inputs "
                f"({_describe_inputs(self._inputs)}) than these ({_describe_inputs(inputs)})."
            )
        stored_target = self._agreed.get("target")
        if target and not (
            stored_target and agreed_target(stored_target).signature() == target.signature()
        ):
            raise InputError(
                f"model.init: {self._init} predicts something else. "
                "For a new last layer, set model.head = []."
            )

    def check_digest(self, digest: str | None) -> None:
        """Raise an error if a SHA-256 `digest` is given, and is not that of the earlier weights."""
        if digest not in (None, self._digest):
            raise InputError(
                f"model.init: {self._init} holds other weights than model.init_sha256 names. "
                "Use the same folder everywhere, or remove that key."
            )

    def load_into(self, network: nn.Module) -> None:
        """Give each of the network's tensors the stored value of the same name."""
        prefix = "0." if "head" in self._settings else ""
        tensors = {}
        for name, tensor in network.state_dict().items():
            stored = tensors[name] = self._tensors.get(prefix + name)
            if stored is None or stored.shape != tensor.shape:
                raise InputError(
                    f"model.init: {self._init} has no {name} of shape {list(tensor.shape)}. It is "
                    f"{self._settings['name']!r} for {self._describe_data()}. Match "
                    "that with model.name and task.image_size."
                )
        network.load_state_dict(tensors)


def _by_name(features: list[Agreement]) -> dict[str, Agreement]:
    return {normalize_name(feature["name"]): feature for feature in features}


def _fits(earlier: Agreement, own: Agreement) -> bool:
    """Return whether this run's table has the earlier model's inputs, each of the same kind.

    A column that only one of the two runs has left out does not count as a difference.
    """
    before, now = _by_name(earlier["features"]), _by_name(own["features"])
    kinds_match = all(
        ("mean" in feature) == ("mean" in now[name])
        and (feature.get("unit") == DATE) == (now[name].get("unit") == DATE)
        for name, feature in before.items()
        if name in now
    )
    lacking = before.keys() - now.keys() - set(map(normalize_name, own["left_out"]))
    added = now.keys() - before.keys() - set(map(normalize_name, earlier["left_out"]))
    return kinds_match and not lacking and not added


def _new_category_notes(earlier: Agreement, own: Agreement) -> Iterator[str]:
    """Yield a warning for each column or category that the earlier model has no input for."""
    before = _by_name(earlier["features"])
    for name, feature in _by_name(own["features"]).items():
        if name not in before:
            yield f"Column {feature['name']!r} is left out, as it was in the model of model.init."
            continue
        known = dict.fromkeys(map(cell_key, before[name].get("categories", [])), 0)
        known = with_other_spellings(known) if before[name].get("yes_no") else known
        if new := [
            value for value in feature.get("categories", []) if cell_key(value) not in known
        ]:
            yield (
                f"The model of model.init has no input for {abbreviate(new)} in column "
                f"{feature['name']!r}, so those rows train as if they had no category."
            )


def _describe_inputs(inputs: ModelInputs) -> str:
    return "; ".join(f"{name.lower()}: {what}" for name, what in inputs.describe().items())
