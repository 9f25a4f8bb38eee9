"""Checks on the pickles in a sharded checkpoint. Each global in a pickle is an import path, which loading may call."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from ..errors import CheckpointError

_FSDP_GLOBALS = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    # Python 3.13 has the paths in a module of their own.
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
}
_ZERO_GLOBALS = {
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _FSDP_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def check_fsdp_metadata(file: Path) -> None:
    """Raise `CheckpointError` unless `file` is a plain index of tensors."""
    try:
        with file.open("rb") as stream:
            entries = _MetadataUnpickler(stream).load().state_dict_metadata
    except (pickle.UnpicklingError, EOFError, AttributeError, TypeError, ValueError) as error:
        raise _refusal(file, error) from error
    # PyTorch stores whatever isn't a tensor as a further pickle inside a shard, and loads that with no restriction.
    if others := [name for name, entry in entries.items() if not isinstance(entry, TensorStorageMetadata)]:
        raise _refusal(file, f"{others[0]!r} isn't a tensor")


def check_zero_shard(file: Path) -> None:
    """Raise `CheckpointError` unless `file` names only tensors and DeepSpeed's own records."""
    try:
        unknown = set(torch.serialization.get_unsafe_globals_in_checkpoint(file)) - _ZERO_GLOBALS
    except (pickle.UnpicklingError, EOFError, RuntimeError, ValueError) as error:
        raise _refusal(file, error) from error
    if unknown:
        raise _refusal(file, f"it names {min(unknown)}")


def _refusal(file: Path, reason: object) -> CheckpointError:
    return CheckpointError(
        f"{file} is damaged, or could run code when it is loaded: {reason}. If you trust the checkpoint, join it with "
        "the engine's own converter."
    )
