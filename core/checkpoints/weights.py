"""Save and load weights, tied ones included, and name what is missing."""

import json
import logging
import os
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import id_tensor_storage
from transformers.utils import (
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)
from transformers.utils.peft_utils import ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME

from ...errors import CheckpointError
from ..checks.first_steps import abridged
from .manifest import is_readable

logger = logging.getLogger(__name__)

PROMPT_ENCODER_NAME = "prompt_encoder.safetensors"


def unshared(state_dict: Mapping[str, Tensor], keep_tied: Collection[str] = ()) -> dict[str, Tensor]:
    """`state_dict` as safetensors can save it: each name but those in `keep_tied` has contiguous memory of its own.

    Tied names are all kept, so that a plain `load_state_dict` reads the file.
    """
    tensors = {name: value for name, value in state_dict.items() if isinstance(value, Tensor) and name not in keep_tied}
    users = Counter(map(id_tensor_storage, tensors.values()))
    copies = {
        name: tensor.to("cpu", copy=True).contiguous()
        for name, tensor in tensors.items()
        if users[id_tensor_storage(tensor)] > 1 or not tensor.is_contiguous()
    }
    return {**state_dict, **copies}


def learns_prompt(model: nn.Module) -> bool:
    """Whether `model` is a PEFT model with virtual tokens."""
    return hasattr(model, "peft_config") and hasattr(model, "prompt_encoder")


def save_prompt_encoder(state_dict: Mapping[str, Tensor], folder: Path) -> None:
    """PEFT saves only the output of a prompt encoder, which is enough to generate with but not to train on."""
    prefix = "prompt_encoder."
    weights = {name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)}
    save_file(unshared(weights), folder / PROMPT_ENCODER_NAME, metadata={"format": "pt"})


def weight_files(folder: Path) -> list[Path]:
    """The files with a whole model's weights. There are none if `folder` holds an adapter or an engine's shards."""
    for single, index in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME), (WEIGHTS_NAME, WEIGHTS_INDEX_NAME):
        if (folder / single).is_file():
            return [folder / single]
        if (folder / index).is_file():
            shards = json.loads(_intact(folder / index).read_bytes())["weight_map"].values()
            return [folder / shard for shard in sorted(set(shards))]
    return []


def load_weights(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Load the weights in a checkpoint or `save_model` folder into `model`, and nothing else."""
    folder = Path(folder)
    if files := weight_files(folder):
        _load_model(model, [_intact(file) for file in files])
        return
    for name in ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME:
        if (folder / name).is_file():
            _load_adapter(model, _intact(folder / name))
            return
    raise CheckpointError(f"{folder} holds no {SAFE_WEIGHTS_NAME}. Name a checkpoint, or a folder from save_model.")


def _load_model(model: nn.Module, files: list[Path]) -> None:
    folder = files[0].parent
    loaded: set[str] = set()
    for file in files:
        loaded |= _load_into(model, _read(file), file)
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


def _load_adapter(model: nn.Module, file: Path) -> None:
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    if not hasattr(model, "peft_config"):
        raise CheckpointError(f"{file} is a PEFT adapter, but {type(model).__name__} has none. Apply the same config.")
    saved = _read(file)
    missing = sorted(get_peft_model_state_dict(model, save_embedding_layers=False).keys() - saved.keys())
    if missing:
        raise CheckpointError(f"{file} lacks the keys {abridged(missing)}. Apply the PEFT config that was saved.")
    encoder, whole = getattr(model, "prompt_encoder", None), file.with_name(PROMPT_ENCODER_NAME)
    weights = _read(_intact(whole)) if encoder is not None and whole.exists() else {}
    # Loaded for inference, the model has no network in its prompt encoder, and takes that network's output.
    if encoder is not None and weights.keys() == encoder.state_dict().keys() and "default.embedding.weight" in weights:
        _load_into(encoder, weights, whole)
        saved["prompt_embeddings"] = weights["default.embedding.weight"]
    set_peft_model_state_dict(model, saved)


def _missing(model: nn.Module, loaded: set[str]) -> list[str]:
    """The model's keys that were loaded neither by name nor through a tied twin."""
    state = model.state_dict(keep_vars=True)
    covered = {_identity(value) for name, value in state.items() if name in loaded}
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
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


def _read(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".safetensors":
        return load_file(file)
    state_dict: dict[str, Tensor] = torch.load(file, map_location="cpu", weights_only=True)
    return state_dict


def _intact(file: Path) -> Path:
    if not file.is_file() or not is_readable(file):
        raise CheckpointError(f"{file} is {'truncated' if file.is_file() else 'missing'}. Use another checkpoint.")
    return file
