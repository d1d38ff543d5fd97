"""Read any Hugging Face model's files, from safetensors only and without the model's own code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from potluck.core.errors import InputError, PotluckError, RunError, import_extra, suggest
from potluck.models.huggingface import adapters, weight_files
from potluck.models.settings import BasePin, ModelSettings


def resolve_source(name: str, root: Path) -> str:
    """Return `model.name` as a full path if it names a folder, and otherwise unchanged."""
    folder = root / Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def refuse_adapter(source: str) -> None:
    """Refuse a folder that holds an adapter, where a whole model is needed."""
    if Path(source, adapters.CONFIG_FILE).exists():
        raise InputError(
            f"model.name: {source} holds an adapter. Make a whole model of it with "
            "potluck export --merge, and name that."
        )


def read_config(source: str, settings: ModelSettings) -> Any:
    """Return the configuration of the model at `source`, with `model.args` applied."""
    with explain_load_errors(source) as transformers:
        refuse_adapter(source)
        config = transformers.AutoConfig.from_pretrained(
            source, revision=settings.revision, trust_remote_code=False
        )
        _check_args(settings.args, config.to_dict())
        if settings.args:  # from the file again, so that derived sizes follow the changes
            stored, _ = config.get_config_dict(source, revision=settings.revision)
            config = config.from_dict(stored | settings.args)
    config._attn_implementation = None  # a repository could name a kernel to download
    return config


def _check_args(args: dict[str, Any], config: dict[str, Any]) -> None:
    """Refuse any of `model.args` that is not a number or a flag in the configuration."""
    known = [key for key, value in config.items() if isinstance(value, int | float | None)]
    for key, value in args.items():
        if key not in known:
            raise InputError(f"model.args: the model has no {key!r}. {suggest(key, known)}")
        if not isinstance(value, int | float):
            raise InputError(f"model.args.{key} should be a number, true or false.")


def read_weights(
    auto_class: Any, source: str, config: Any, dtype: Any, settings: ModelSettings
) -> tuple[Any, list[str]]:
    """Load the model at `source` with one of transformers' auto classes.

    Return the model, and the names of the parameters that the files did not supply. With
    `model.pretrained = false`, all weights are random and no names are returned.
    """
    if settings.pretrained is False:
        return auto_class.from_config(config, trust_remote_code=False, dtype=dtype), []
    model, report = auto_class.from_pretrained(
        source,
        revision=settings.revision,
        config=config,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    mismatched = (key for key, *_ in report["mismatched_keys"])
    return model, sorted({*report["missing_keys"], *mismatched})


def enable_gradient_checkpointing(model: Any, name: str) -> None:
    """Make a model recompute its activations, or refuse if it cannot. `name` is `model.name`."""
    if not model.supports_gradient_checkpointing:
        raise InputError(f"{name} lacks model.gradient_checkpointing. Remove it.")
    enable = getattr(model, "activation_checkpointing_enable", None)  # its newer name
    (enable or model.gradient_checkpointing_enable)()


def pin_weights(source: str, settings: ModelSettings) -> BasePin:
    """Return the commit that `model.revision` stands for now, and the digest of its weights."""
    with explain_load_errors(source):
        commit = weight_files.find_commit(source, settings.revision)
        return BasePin(commit=commit, sha256=weight_files.weights_digest(source, commit))


def check_digest(source: str, settings: ModelSettings) -> None:
    """Refuse frozen weights that differ from those which the run's adapter or head trains on."""
    if not (expected := settings.base_sha256):
        return
    if (found := weight_files.weights_digest(source, settings.revision)) != expected:
        commit = f" (revision {settings.revision})" if settings.revision else ""
        raise RunError(  # which a real site passes on to the coordinator
            f"This copy of {settings.name} has other weights than the run's base model, so the "
            f"{'head' if settings.freeze else 'adapter'} does not fit it. Its digest is {found}, "
            f"and the run's is {expected}. Use the files that the run began with{commit}."
        )


@contextmanager
def explain_load_errors(source: str) -> Iterator[Any]:
    """Yield the `transformers` module, and turn errors in reading `source` into advice."""
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # converting writes to the Hub
    try:
        with quiet_transformers() as transformers:
            yield transformers
    except PotluckError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"Cannot load the model {source!r}. model.name should be a folder, "
            "or the id of a Hugging Face model that you can reach (a gated one needs "
            "HF_TOKEN), with safetensors weights and no code of its own. "
            f"The cause: {reason}"
        ) from error


_HUB_KERNELS = "USE_HUB_KERNELS"


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Yield the `transformers` module, showing only its errors and download progress bars.

    Models that are made within the context use no kernels from the Hub. On a GPU, `transformers`
    would otherwise download compiled code that no owner has allowed, and fail without a network.
    """
    transformers = import_extra("transformers", "text")
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if bars:
        logging.disable_progress_bar()
        if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
            import_extra("huggingface_hub.utils", "text").enable_progress_bars()
    hub_kernels = os.environ.get(_HUB_KERNELS)
    os.environ[_HUB_KERNELS] = "NO"
    try:
        yield transformers
    finally:
        os.environ.pop(_HUB_KERNELS, None)
        if hub_kernels is not None:
            os.environ[_HUB_KERNELS] = hub_kernels
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
