"""The manifest of a checkpoint, and how to tell a whole checkpoint from a broken one."""

import json
import logging
import os
import re
import zipfile
from pathlib import Path
from typing import Any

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


def write_manifest(folder: Path, **state: Any) -> None:
    """Record the size of every file in `folder`, along with `state`."""
    files = {file.relative_to(folder).as_posix(): file.stat().st_size for file in files_in(folder)}
    manifest = {"format_version": FORMAT_VERSION, "files": files, **state}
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
    """The newest checkpoint with nothing missing or truncated. Each newer one draws a warning."""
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
    """What is wrong with a checkpoint, if anything. It reads sizes and headers, never the tensors."""
    if not folder.is_dir():
        return "there is no such folder"
    if not (folder / MANIFEST_NAME).exists():
        return _fault_in_stock_checkpoint(folder)
    if not is_readable(folder / MANIFEST_NAME):
        return f"{MANIFEST_NAME} is truncated"
    for name, size in read_manifest(folder)["files"].items():
        file = folder / name
        if not file.is_file():
            return f"{name} is missing"
        # A file of another size is accepted if its format shows it to be complete: people edit config.json.
        if file.stat().st_size != size and not is_readable(file, otherwise=file.stat().st_size > size):
            return f"{name} is truncated ({file.stat().st_size:,} of {size:,} bytes)"
    return None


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
    except (ValueError, SafetensorError):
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
