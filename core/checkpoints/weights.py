"""Save and load weights, tied ones included, and name what is missing."""

import json
import logging
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import (
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)
from transformers.utils.peft_utils import ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME

from ...errors import CheckpointError
from ...models import prompted_files
from ...models.prompted_lm import PromptedLM
from ...models.weight_files import read_weights, unshared, write_weights
from ..checks.buffers import is_state
from ..checks.first_steps import abridged
from ..model.forward import transformers_models
from ..upstream.layers import names_never_saved
from .manifest import is_readable

logger = logging.getLogger(__name__)

PROMPT_ENCODER_NAME = "prompt_encoder.safetensors"
OUTSIDE_ADAPTER_NAME = "outside_adapter.safetensors"


def saveable(model: nn.Module, state_dict: dict[str, Any] | None) -> dict[str, Any] | None:
    """The `state_dict` to give `Trainer`, which refuses tied weights that the model doesn't declare."""
    declared = getattr(model, "all_tied_weights_keys", ()) if isinstance(model, PreTrainedModel) else ()
    given = model.state_dict() if state_dict is None else state_dict
    copied = unshared(given, keep_tied=declared)
    return copied if any(copied[name] is not value for name, value in given.items()) else state_dict


def save_beside_adapter(model: nn.Module, state_dict: Mapping[str, Tensor], folder: Path) -> None:
    """Write what training changes in a PEFT model, and PEFT doesn't save."""
    # PEFT saves only the output of a prompt encoder, which is enough to generate with but not to train on.
    prefix = "prompt_encoder."
    if encoder := {name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)}:
        write_weights(encoder, folder / PROMPT_ENCODER_NAME)
    (folder / OUTSIDE_ADAPTER_NAME).unlink(missing_ok=True)
    # Any forward may update a buffer. But in a transformers model, a package's layers hold the base's constants.
    constant = {each for base in transformers_models(model) for each in base.modules() if _is_from_a_package(each)}
    names = _outside_adapter(model, lambda module: module not in constant or _tracks_statistics(module))
    if outside := {name: state_dict[name] for name in names if name in state_dict}:
        write_weights(outside, folder / OUTSIDE_ADAPTER_NAME)


def load_beside_adapter(model: nn.Module, folder: Path) -> None:
    """Load the trained weights that aren't the adapter's, or say that `folder` lacks them."""
    file = folder / OUTSIDE_ADAPTER_NAME
    loaded = _load_into(model, read_weights(file), file) if file.exists() else set()
    if unexpected := sorted(loaded - model.state_dict().keys()):
        logger.warning(f"{file} has keys that the model lacks, which go unused: {abridged(unexpected)}.")
    if missing := [name for name in _outside_adapter(model, _tracks_statistics) if name not in loaded]:
        logger.warning(
            f"{folder} holds an adapter without {abridged(missing)}. Training changes these too, but they keep their "
            "present values, so the model may not be the one that was saved."
        )


def _outside_adapter(model: Any, has_buffers: Callable[[nn.Module], bool]) -> list[str]:
    """The trainable parameters, and the buffers of these modules, that no adapter's file holds."""
    from peft import get_peft_model_state_dict

    state = model.state_dict(keep_vars=True)
    saved = {
        id(value)
        for name, adapter in model.peft_config.items()
        if not adapter.is_prompt_learning or adapter.modules_to_save
        for value in get_peft_model_state_dict(model, state, name, save_embedding_layers=False).values()
    }
    statistics = {
        id(each) for module in filter(has_buffers, model.modules()) for each in module.buffers(False) if is_state(each)
    }
    return [
        name
        for name, value in state.items()
        if (getattr(value, "requires_grad", False) or id(value) in statistics)
        and id(value) not in saved
        and not name.startswith("prompt_encoder.")
        and not model.peft_config.keys() & name.split(".")
    ]


def _is_from_a_package(module: nn.Module) -> bool:
    home = type(module).__module__
    file = getattr(sys.modules.get(home), "__file__", None) or ""
    return home.startswith(("torch.", "transformers.", "peft.")) or "-packages" in file


def _tracks_statistics(module: nn.Module) -> bool:
    return bool(getattr(module, "track_running_stats", False))


def is_plain(model: nn.Module, folder: Path) -> bool:
    """Whether `load_weights` reads `folder`, which it doesn't if that holds an engine's shards."""
    return bool(weight_files(folder) or _adapter_files(model, folder))


def _adapter_files(model: nn.Module, folder: Path) -> dict[str, Path]:
    """The file of each of the model's adapters. PEFT gives each a folder, except the one called `default`."""

    def file_in(place: Path) -> Path | None:
        return next(
            (place / n for n in (ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME) if (place / n).is_file()), None
        )

    names = list(getattr(model, "peft_config", ()))
    files = {name: file for name in names if (file := file_in(folder / name))}
    if outer := file_in(folder):
        # transformers writes its active adapter there, whatever that is called.
        is_peft_default = "default" in names and not isinstance(model, PreTrainedModel)
        active: Any = ["default"] if is_peft_default or not names else model.active_adapters
        files.setdefault((active() if callable(active) else active)[0], outer)
    return files


def weight_files(folder: Path) -> list[Path]:
    """The files with a whole model's weights. There are none if `folder` holds an adapter or an engine's shards."""
    for single, index in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME), (WEIGHTS_NAME, WEIGHTS_INDEX_NAME):
        if (folder / single).is_file():
            return [folder / single]
        if (folder / index).is_file():
            if not is_readable(folder / index):
                raise CheckpointError(f"{folder / index} is truncated. Restore it, or use another checkpoint.")
            shards = json.loads((folder / index).read_bytes())["weight_map"].values()
            return [folder / shard for shard in sorted(set(shards))]
    return []


def load_weights(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Load the weights in a checkpoint or `save_model` folder into `model`, and nothing else."""
    folder = Path(folder)
    if isinstance(model, PromptedLM) and (folder / prompted_files.MANIFEST).exists():
        prompted_files.load_trained(model, folder)
        return
    if files := weight_files(folder):
        _load_model(model, files)
        return
    if adapters := _adapter_files(model, folder):
        for name, file in adapters.items():
            _load_adapter(model, name, file, folder)
        load_beside_adapter(model, folder)
        return
    raise CheckpointError(f"{folder} holds no {SAFE_WEIGHTS_NAME}. Name a checkpoint, or a folder from save_model.")


def _load_model(model: nn.Module, files: list[Path]) -> None:
    folder = files[0].parent
    loaded: set[str] = set()
    if absent := next((file for file in files if not is_readable(file)), None):
        # Checked first, so that a broken shard doesn't leave the model half loaded.
        raise CheckpointError(f"{absent} is {'truncated' if absent.exists() else 'missing'}. Use another checkpoint.")
    for file in files:
        loaded |= _load_into(model, read_weights(file), file)
    missing = _missing(model, loaded)
    unexpected = sorted(loaded - model.state_dict().keys())
    if missing and unexpected and isinstance(model, PreTrainedModel):
        # `save_pretrained` writes some families under their original names, which only `from_pretrained` converts.
        family: Any = type(model)
        twin, report = family.from_pretrained(folder, config=model.config, output_loading_info=True)
        state_dict = {name: value for name, value in twin.state_dict().items() if name not in report["missing_keys"]}
        missing = _missing(model, _load_into(model, state_dict, folder))
        unexpected = sorted(report["unexpected_keys"])
    _report(model, folder, missing, unexpected)


def _load_adapter(model: nn.Module, name: str, file: Path, folder: Path) -> None:
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    if not hasattr(model, "peft_config"):
        raise CheckpointError(f"{file} is a PEFT adapter, but {type(model).__name__} has none. Apply the same config.")
    saved = read_weights(file)
    if isinstance(model, PreTrainedModel):
        # transformers saves an adapter under the names that a `PeftModel` would give it.
        saved = {key.removeprefix("base_model.model."): value for key, value in saved.items()}
    missing = sorted(
        get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False).keys() - saved.keys()
    )
    if missing:
        raise CheckpointError(f"{file} lacks the keys {abridged(missing)}. Apply the PEFT config that was saved.")
    encoder, whole = getattr(model, "prompt_encoder", None), folder / PROMPT_ENCODER_NAME
    weights = read_weights(whole) if encoder is not None and whole.exists() else {}
    # Loaded for inference, the model has no network in its prompt encoder, and takes that network's output.
    if encoder is not None and weights.keys() == encoder.state_dict().keys() and f"{name}.embedding.weight" in weights:
        _load_into(encoder, weights, whole)
        saved["prompt_embeddings"] = weights[f"{name}.embedding.weight"]
    set_peft_model_state_dict(model, saved, name)


def _missing(model: nn.Module, loaded: set[str]) -> list[str]:
    """The model's keys that were loaded neither by name nor through a tied twin."""
    state = model.state_dict(keep_vars=True)
    covered = {_identity(value) for name, value in state.items() if name in loaded}
    unsaved = names_never_saved(model)
    return [name for name, value in state.items() if _identity(value) not in covered and name not in unsaved]


def _identity(value: Any) -> object:
    return (value.device, value.data_ptr(), value.numel()) if isinstance(value, Tensor) else id(value)


def _report(model: nn.Module, folder: Path, missing: list[str], unexpected: list[str]) -> None:
    trainable = {name for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
    lacks = f"{folder} lacks the keys {abridged(missing)} of {type(model).__name__}"
    if trainable.intersection(missing):
        instead = f" It has {abridged(unexpected)} instead." if unexpected else ""
        raise CheckpointError(f"{lacks}.{instead} Build the model as it was when it was saved.")
    # A user's own `save_model` may leave out what is frozen.
    if missing:
        logger.warning(f"{lacks}. They aren't trainable, and keep their present values.")
    if unexpected:
        logger.warning(f"{folder} has keys that {type(model).__name__} lacks, which go unused: {abridged(unexpected)}.")


def _load_into(model: nn.Module, state_dict: dict[str, Tensor], source: Path) -> set[str]:
    try:
        model.load_state_dict(state_dict, strict=False)
    except RuntimeError as error:
        raise CheckpointError(f"{source} doesn't fit the model. Build it as it was when saved. {error}") from error
    return set(state_dict)
