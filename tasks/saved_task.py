"""What a saved run says about its task, so that it can be used without its config."""

import json
import re
from itertools import chain
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from .registry import RECIPES

TASK_NAME = "task.json"
FORMAT_VERSION = 1
SETTINGS = ("columns", "max_length")
"""These shape the model's inputs, and can't name code."""


def write_task(folder: Path, recipe: str, values: dict[str, Any]) -> None:
    """A registered task is saved as the built-in one that it extends, because a preset's file could name code."""
    content = {"format_version": FORMAT_VERSION, "task": next(name for name in RECIPES if RECIPES[name] == recipe)}
    (folder / TASK_NAME).write_text(json.dumps(content | values, indent=2) + "\n", encoding="utf-8")


def read_saved(file: Path) -> dict[str, Any]:
    """What `file` holds, or nothing if it isn't there."""
    try:
        content: dict[str, Any] = json.loads(file.read_bytes()) if file.is_file() else {}
        if not content or (content["format_version"] <= FORMAT_VERSION and content.get("task") in (None, *RECIPES)):
            return content
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"{file} is damaged ({error}). Restore it.") from error
    raise CheckpointError(f"{file} names a task or a format that this trainersmith lacks. Upgrade it.")


def task_of(folder: Path) -> dict[str, Any]:
    """The task and its settings, as far as `folder` tells."""
    # A run that was cut short has only its checkpoints.
    file = next(chain(folder.glob(TASK_NAME), folder.glob(f"checkpoint-*/{TASK_NAME}")), folder / TASK_NAME)
    saved, config = read_saved(file), folder / "config.json"
    is_ready_made = config.is_file() and re.search(rb'"trainersmith_\w*autoencoder"', config.read_bytes())
    found = {"task": "autoencoder"} if is_ready_made or (folder / "autoencoder.json").is_file() else {}
    return found | {name: saved[name] for name in ("task", *SETTINGS) if saved.get(name)}
