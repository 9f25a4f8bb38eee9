"""Reading and writing one file of weights."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.pytorch_utils import id_tensor_storage

from ..errors import CheckpointError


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


def write_weights(weights: Mapping[str, Tensor], path: Path, **metadata: str) -> None:
    """Write a safetensors file. It gets its name only once it is whole, so a later save can trust it."""
    partial = path.with_name(f"_{path.name}.partial")
    try:
        save_file(unshared(weights), partial, metadata={"format": "pt", **metadata})
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors in a safetensors file, or in a pickle, from which no code is run."""
    try:
        weights: dict[str, Tensor] = (
            load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
    except (OSError, SafetensorError, RuntimeError, EOFError) as error:
        state = "truncated or damaged" if path.is_file() else "missing"
        raise CheckpointError(f"{path} is {state} ({error}). Restore it, or use another checkpoint.") from error
    return weights


def read_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return dict(file.metadata() or {})
