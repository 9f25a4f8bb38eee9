"""The manifest of a checkpoint, and how to tell a whole checkpoint from a broken one."""

import functools
import hashlib
import json
import logging
import os
import re
import time
import zipfile
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.utils import SAFE_WEIGHTS_NAME

from ...errors import CheckpointError

logger = logging.getLogger(__name__)

MANIFEST_NAME = "trainersmith.json"
FORMAT_VERSION = 1

_FOLDER_NAME = re.compile(r"checkpoint-(\d+)")
_UPSTREAM_SENTINEL = "checkpoint-is-incomplete.txt"
# FSDP and DeepSpeed have their own names. DeepSpeed's `global_step` folder holds weights and optimizer alike.
_WEIGHTS = ("model*.safetensors", "pytorch_model*", "**/adapter_model.*", "global_step*")
_OPTIMIZER = ("*optimizer*", "global_step*")
_TENSOR_FILES = (".safetensors", ".pt", ".pth", ".bin", ".distcp")
_TRAINING_STATE = (MANIFEST_NAME, TRAINER_STATE_NAME, OPTIMIZER_NAME, "rng_state*.pth", _UPSTREAM_SENTINEL)


def write_manifest(folder: Path, **state: Any) -> None:
    """Record the size of every file in `folder` and the checksum of each that holds tensors, along with `state`."""
    files = {file.relative_to(folder).as_posix(): file for file in files_in(folder)}
    manifest = {
        "format_version": FORMAT_VERSION,
        "saved_at": time.time(),
        "files": {name: file.stat().st_size for name, file in files.items()},
        "checksums": {name: _checksum(file) for name, file in files.items() if file.suffix in _TENSOR_FILES},
        **state,
    }
    (folder / MANIFEST_NAME).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest, which is empty for a checkpoint of the stock trainers."""
    file = folder / MANIFEST_NAME
    if not file.exists():
        return {}
    manifest: dict[str, Any] = json.loads(file.read_text(encoding="utf-8"))
    if manifest["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{file} has format version {manifest['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade trainersmith."
        )
    return manifest


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def checkpoints_in(run_folder: str | os.PathLike[str]) -> dict[int, Path]:
    """The checkpoint folders of a run by step, whole or not, newest first."""
    matches = ((_FOLDER_NAME.fullmatch(path.name), path) for path in Path(run_folder).glob("checkpoint-*"))
    return dict(sorted(((int(match[1]), path) for match, path in matches if match and path.is_dir()), reverse=True))


def last_whole_checkpoint(run_folder: str | os.PathLike[str]) -> Path | None:
    """The newest checkpoint with nothing missing, truncated or damaged. Each newer one draws a warning."""
    for folder in checkpoints_in(run_folder).values():
        fault = find_fault(folder)
        if fault is None:
            return folder
        logger.warning(f"Passing over the checkpoint {folder}: {fault}.")
    return None


def require_whole(folder: str | os.PathLike[str]) -> None:
    """Raise `CheckpointError`, naming the file, unless `folder` is a whole checkpoint."""
    if fault := find_fault(Path(folder)):
        raise CheckpointError(
            f"Can't use the checkpoint {folder}: {fault}. Name another, or pass resume_from_checkpoint=True to take "
            "the newest whole one."
        )


def find_fault(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    if not folder.is_dir():
        return "there is no such folder"
    if not (folder / MANIFEST_NAME).exists():
        return _fault_in_stock_checkpoint(folder)
    if not is_readable(folder / MANIFEST_NAME):
        return f"{MANIFEST_NAME} is truncated"
    manifest = read_manifest(folder)
    for name, size in manifest["files"].items():
        file, checksum = folder / name, manifest.get("checksums", {}).get(name)
        if not file.is_file():
            return f"{name} is missing"
        stat = file.stat()
        if stat.st_size != size:
            # A file of another size is accepted if its format shows it to be complete: people edit config.json.
            if not is_readable(file, otherwise=stat.st_size > size):
                return f"{name} is truncated ({stat.st_size:,} of {size:,} bytes)"
        elif checksum is None:
            if not is_readable(file):
                return f"{name} is damaged"
        elif _remembered_checksum(file.resolve(), stat.st_ctime_ns) != checksum:
            return f"{name} is damaged, or was changed: it doesn't have the checksum in {MANIFEST_NAME}"
    return None


def saved_at(folder: Path) -> float | None:
    """When this library or `Trainer` wrote the checkpoint, or None if neither did.

    The folder's own time won't do: it changes whenever a file is added or removed.
    """
    own_files = [file for pattern in _TRAINING_STATE for file in folder.glob(pattern)]
    if not own_files:
        return None
    recorded = json.loads((folder / MANIFEST_NAME).read_bytes()) if is_readable(folder / MANIFEST_NAME) else {}
    return float(recorded.get("saved_at") or min(file.stat().st_mtime for file in own_files))


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


@functools.lru_cache(maxsize=256)
def _remembered_checksum(file: Path, changed_at: int) -> str:
    """A resume first chooses a checkpoint and then verifies it, and needn't read it twice for that."""
    return _checksum(file)


def has_optimizer(folder: Path) -> bool:
    return _holds(folder, *_OPTIMIZER)


def is_readable(file: Path, otherwise: bool = True) -> bool:
    """Whether `file` ends where its format says it should. The answer is `otherwise` for an unknown format."""
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix == ".safetensors":
            safe_open(file, framework="pt")
        elif file.suffix in (".pt", ".pth", ".bin"):
            return zipfile.is_zipfile(file)
        else:
            return otherwise
    except (OSError, ValueError, SafetensorError):
        return False
    return True


def _fault_in_stock_checkpoint(folder: Path) -> str | None:
    if (folder / _UPSTREAM_SENTINEL).exists():
        return f"it holds {_UPSTREAM_SENTINEL}"
    for file in files_in(folder):
        if not is_readable(file):
            return f"{file.relative_to(folder)} is truncated"
    present = {SAFE_WEIGHTS_NAME: _holds(folder, *_WEIGHTS), TRAINER_STATE_NAME: _holds(folder, TRAINER_STATE_NAME)}
    for index in folder.glob("*.index.json"):
        present |= {shard: (folder / shard).exists() for shard in json.loads(index.read_bytes())["weight_map"].values()}
    training_state = {
        OPTIMIZER_NAME: has_optimizer(folder),
        SCHEDULER_NAME: _holds(folder, SCHEDULER_NAME, "global_step*"),
        "rng_state.pth": _holds(folder, "rng_state*.pth"),
    }
    # `save_only_model` leaves out all three.
    if any(training_state.values()):
        present |= training_state
    return next((f"{name} is missing" for name, found in present.items() if not found), None)


def _holds(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)
