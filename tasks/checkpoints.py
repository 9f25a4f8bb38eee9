"""What a checkpoint argument points to."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.checkpoints.manifest import checkpoints_in, last_whole_checkpoint, require_whole
from ..errors import CheckpointError, SettingError
from ..models.prompted_files import MANIFEST
from ..models.prompted_lm import PromptedLM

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
        return output_dir if not checkpoints_in(output_dir) and _has_weights(output_dir) else _newest(output_dir)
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
    elif not _has_weights(folder):
        return _newest(folder) if checkpoints_in(folder) else folder
    return folder


def require_room(model: Any, output_dir: Path) -> None:
    """Refuse an `output_dir` that holds another kind of model, whose files would later be loaded instead of ours."""
    own = (
        "adapter_config.json" if hasattr(model, "peft_config") else MANIFEST if isinstance(model, PromptedLM) else None
    )
    kinds = {name for name in ("adapter_config.json", MANIFEST) if (output_dir / name).is_file()}
    if kinds - {own} or (own and not kinds and _has_weights(output_dir)):
        raise SettingError(f"{output_dir} holds another kind of model than this run saves. Choose a new `output_dir`.")
    base = getattr(getattr(model, "active_peft_config", None), "base_model_name_or_path", None)
    if base and os.path.isdir(base) and Path(base).resolve().parent == output_dir.resolve():
        raise SettingError(f"The adapter needs {base}, which this run could overwrite. Choose a new `output_dir`.")


def looks_like_path(name: str) -> bool:
    """Whether a name that isn't on the disk was meant as a path, rather than as `owner/model` on the hub."""
    first = name.partition("/")[0]
    fits_the_hub = name.count("/") <= 1 and ":" not in name
    return name.startswith((".", "/", "~", "checkpoint-")) or not fits_the_hub or os.path.isdir(first)


def _has_weights(folder: Path) -> bool:
    names = [file.name for pattern in _WEIGHT_FILES for file in folder.glob(pattern)]
    return any(not name.startswith("frozen-") for name in names)


def _newest(run_folder: Path) -> Path:
    newest = last_whole_checkpoint(run_folder)
    if newest is None:
        raise CheckpointError(f"{run_folder} holds no whole checkpoint. Check `output_dir`, or name a checkpoint.")
    return newest
