"""Which task a saved run belongs to, so that it can be used without its config."""

import json
import re
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from .registry import RECIPES

TASK_NAME = "task.json"
FORMAT_VERSION = 1

# These shape the model's inputs, and can't name code.
_SETTINGS = ("columns", "max_length")


def write_task(recipe: str, settings: Any, folder: Path) -> None:
    """A registered task is saved as the built-in one that it extends."""
    task = next(name for name, each in RECIPES.items() if each == recipe)
    content = {"format_version": FORMAT_VERSION, "task": task} | {name: getattr(settings, name) for name in _SETTINGS}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / TASK_NAME).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_task(folder: Path) -> dict[str, Any]:
    """The task and its settings, if known. It is always a built-in one, because a preset's file could name code."""
    if not (file := folder / TASK_NAME).is_file():
        config = folder / "config.json"
        is_ready_made = config.is_file() and re.search(rb'"trainersmith_\w*autoencoder"', config.read_bytes())
        return {"task": "autoencoder"} if is_ready_made or (folder / "autoencoder.json").is_file() else {}
    try:
        content = json.loads(file.read_bytes())
        if content["format_version"] <= FORMAT_VERSION and content["task"] in RECIPES:
            return {name: content[name] for name in ("task", *_SETTINGS) if content.get(name)}
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"{file} is damaged ({error}). Restore it, or give --task.") from error
    raise CheckpointError(f"{file} names a task or a format that this release lacks. Upgrade it, or give --task.")
