"""What a checkpoint argument points to."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.checkpoints.manifest import checkpoints_in, last_whole_checkpoint, require_whole
from ..errors import CheckpointError
from ..models.prompted_files import MANIFEST
from .saved_task import TASK_NAME, read_saved

Checkpoint = str | os.PathLike[str] | bool | None

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*", "adapter_model.*", MANIFEST)


@dataclass
class Start:
    """Where training starts: from `source`, a folder or hub id, with or without its optimizer and data position."""

    source: Path | str | None = None
    resumes: bool = False


def check_types(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, str | os.PathLike | bool | None):
            raise TypeError(f"{name} is a {type(value).__name__}, but must be a path, a model name or True.")


def find_start(
    checkpoint: Checkpoint,
    resume_from_checkpoint: Checkpoint,
    resume_training: Checkpoint,
    output_dir: Path,
    models: Mapping[str, Mapping[str, Any]],
) -> Start:
    requested = checkpoint or resume_from_checkpoint
    resumes = bool(resume_training) or (resume_training is None and not checkpoint and bool(requested))
    if not resumes:
        return Start(find_weights(requested, output_dir, models))
    folder = output_dir if isinstance(requested, bool) or not requested else Path(requested)
    if not isinstance(resume_training, bool | None):
        named = [folder / resume_training, folder.parent / resume_training, Path(resume_training)]
        folder = next((path for path in named if path.is_dir()), named[0])
    elif checkpoints_in(folder) or folder == output_dir:
        folder = _newest(folder)
    require_whole(folder)
    return Start(folder, resumes=True)


def find_weights(
    checkpoint: Checkpoint, output_dir: Path, models: Mapping[str, Mapping[str, Any]]
) -> Path | str | None:
    """A folder with weights, or a hub id."""
    if not checkpoint:
        return None
    if checkpoint is True:
        # With `save_strategy: no`, the model saved at the end is all there is.
        return output_dir if not checkpoints_in(output_dir) and has_weights(output_dir) else _newest(output_dir)
    folder = Path(checkpoint).expanduser()
    if os.path.isfile(folder):
        if folder.name not in ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors"):
            raise CheckpointError(f"{folder} is a file. Name the folder of a checkpoint or of a saved model.")
        folder = folder.parent
    if not os.path.isdir(folder):
        if isinstance(checkpoint, str) and not looks_like_path(checkpoint):
            return str(models.get(checkpoint, {}).get("model", checkpoint))
        raise CheckpointError(f"There is no checkpoint folder {str(folder)!r}.")
    if folder in checkpoints_in(folder.parent).values():
        require_whole(folder)
        return folder
    return trained_model_in(folder) or folder


def trained_model_in(run_folder: Path) -> Path | None:
    """The latest weights of a run: its final model, or its newest checkpoint if it was cut short."""
    steps = checkpoints_in(run_folder)
    # A run that finished, was resumed and was then cut short has both. Older ones don't record their last step.
    if has_weights(run_folder) and read_saved(run_folder / TASK_NAME).get("step", math.inf) >= max(steps, default=0):
        return run_folder
    return _newest(run_folder) if steps else None


def looks_like_path(name: str) -> bool:
    """Whether a name that isn't on the disk was meant as a path, rather than as `owner/model` on the hub."""
    first = name.partition("/")[0]
    fits_the_hub = name.count("/") <= 1 and ":" not in name
    return name.startswith((".", "/", "~", "checkpoint-")) or not fits_the_hub or os.path.isdir(first)


def has_weights(folder: Path) -> bool:
    names = [file.name for pattern in _WEIGHT_FILES for file in folder.glob(pattern)]
    return any(not name.startswith("frozen-") for name in names)


def _newest(run_folder: Path) -> Path:
    newest = last_whole_checkpoint(run_folder)
    if newest is None:
        raise CheckpointError(f"{run_folder} holds no whole checkpoint. Check `output_dir`, or name a checkpoint.")
    return newest
