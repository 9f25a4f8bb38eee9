"""The tasks and their presets."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import SettingError, UnknownNameError
from .config_file import read_config
from .names import suggestion

# Named rather than imported, so that listing the tasks needs no torch, and only `grpo` needs TRL.
RECIPES = {
    "general": "general:General",
    "text_generation": "language:TextGeneration",
    "text2text": "language:TextToText",
    "text_classification": "classification:TextClassification",
    "image_classification": "classification:ImageClassification",
    "autoencoder": "autoencoder:Autoencoding",
    "embeds_to_text": "embeds:EmbedsToText",
    "grpo": "grpo:Reinforcement",
}


@dataclass(frozen=True)
class Task:
    name: str
    recipe: str
    description: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The settings that each short model name stands for."""


_registered: dict[str, Task] = {}


def register_task(name: str, preset: str | os.PathLike[str] | Mapping[str, Any]) -> None:
    """Make `name` a task of `TaskTrainer`. Registering a name again replaces its preset.

    Args:
        name: Any name but a built-in task's.
        preset: A YAML file or a dict of default settings. `base` names the task that it extends (by default
            `general`), `description` is one line about it, and `models` maps short model names to settings.
    """
    if name in RECIPES:
        raise SettingError(f"{name!r} is a built-in task. Register yours under another name, with `base: {name}`.")
    _registered[name] = _derived(name, preset)


def known_tasks() -> dict[str, Task]:
    return {name: _built_in(name) for name in RECIPES} | _registered


def find_task(name: object) -> Task:
    """The task of this name, or the one in this preset file."""
    if isinstance(name, str | os.PathLike) and Path(name).suffix.lower() in (".yaml", ".yml"):
        return _derived(os.path.abspath(name), name)
    return _named(name)


def _named(name: object) -> Task:
    tasks = known_tasks()
    if not isinstance(name, str) or name not in tasks:
        raise UnknownNameError(f"There is no task {name!r}. {suggestion(name, tasks)}")
    return tasks[name]


@cache
def _built_in(name: str) -> Task:
    return _extended(Task(name, RECIPES[name]), read_config(Path(__file__).with_name("presets") / f"{name}.yaml"))


def _derived(name: str, preset: str | os.PathLike[str] | Mapping[str, Any]) -> Task:
    values = dict(preset) if isinstance(preset, Mapping) else read_config(Path(preset))
    base = _named(values.pop("base", "general"))
    return _extended(replace(base, name=name), {"output_dir": f"outputs/{Path(name).stem}", **values})


def _extended(base: Task, values: dict[str, Any]) -> Task:
    description, models = values.pop("description", base.description), values.pop("models", {})
    if not isinstance(models, Mapping) or not all(isinstance(each, Mapping) for each in models.values()):
        raise SettingError(f"`models` of the task {base.name!r} must map names to settings: `small: {{model: ...}}`.")
    return Task(base.name, base.recipe, str(description), {**base.settings, **values}, {**base.models, **models})
