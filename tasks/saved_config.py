"""Write a run's settings as the YAML that repeats it."""

import dataclasses
import enum
import inspect
import logging
import os
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from .. import losses
from ..losses.base import WeightedSum
from .checkpoints import Start
from .config_file import dump_yaml
from .objects import is_import_path
from .settings import FORMAT_VERSION, PATH_SETTINGS, Config

logger = logging.getLogger(__name__)

CONFIG_NAME = "task_config.yaml"


class _UnnamedError(Exception):
    """The value exists only in memory."""


def save_config(config: Config, start: Start, run: Mapping[str, Any], output_dir: Path) -> None:
    """`run` holds the other arguments of `train`. What YAML can't name is listed in a comment and a warning."""
    settings: dict[str, Any] = {"format_version": FORMAT_VERSION, "task": config.task.name}
    defaults = {each.name: each.default for each in dataclasses.fields(config.given_arguments or Config)}
    values = {key: value for key, value in config.values.items() if not key.endswith("_checkpoint")}
    values.pop("resume_training", None)
    values |= {key: value for key, value in run.items() if value is not None}
    if start.source is not None:
        source = str(start.source.absolute()) if isinstance(start.source, Path) else start.source
        values["resume_from_checkpoint" if start.resumes else "train_checkpoint"] = source
    unnamed = []
    for key, value in values.items():
        is_default = key in defaults and key not in config.task.settings and value == defaults[key]
        if key == "hub_token" or is_default or (key == "model" and value is None):
            continue
        try:
            settings[key] = _described(_absolute(value, config.folder, key in PATH_SETTINGS))
        except _UnnamedError:
            unnamed.append(key)
    note = ""
    if unnamed:
        note = f"These were objects in memory. Pass them again to repeat the run: {', '.join(unnamed)}."
        logger.warning("%s is incomplete. %s", output_dir / CONFIG_NAME, note)
    output_dir.mkdir(parents=True, exist_ok=True)
    (output_dir / CONFIG_NAME).write_text((note and f"# {note}\n") + dump_yaml(settings), encoding="utf-8")


def _absolute(value: Any, folder: Path | None, is_path: bool) -> Any:
    """`value` with its paths and the user's modules made absolute, so that any working folder will do."""
    if isinstance(value, dict):
        return {_absolute(key, folder, False): _absolute(each, folder, is_path) for key, each in value.items()}
    if isinstance(value, list):
        return [_absolute(each, folder, False) for each in value]
    if is_import_path(value):
        module, _, name = value.rpartition(":")
        file = module if module.endswith(".py") else f"{module}.py"
        found = [place / file for place in (Path.cwd(), folder) if place and (place / file).is_file()]
        return f"{found[0]}:{name}" if found else value
    if is_path and isinstance(value, str | os.PathLike) and os.path.exists(value):
        return os.path.abspath(value)
    return value


def _described(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | set) and len(value) <= 1000:
        return [_described(each) for each in value]
    if isinstance(value, dict):
        return {_described(key): _described(each) for key, each in value.items()}
    if isinstance(value, WeightedSum):
        return _sum_of_losses(value, 1.0)
    if isinstance(value, losses.Loss):
        return {_import_path(type(value)): _constructor_settings(value)}
    if isinstance(value, partial) and not value.args:
        return {_import_path(value.func): _described(value.keywords)}
    if inspect.isfunction(value) or isinstance(value, type):
        return _import_path(value)
    if dataclasses.is_dataclass(value) and hasattr(value, "to_dict"):
        return _described(value.to_dict())
    raise _UnnamedError


def _sum_of_losses(loss: Any, weight: Any) -> list[Any]:
    if isinstance(loss, WeightedSum):
        if any(callable(factor) for factor, _ in loss.parts):
            raise _UnnamedError
        return [each for factor, part in loss.parts for each in _sum_of_losses(part, weight * factor)]
    described = _described(loss)
    name, settings = next(iter(described.items())) if isinstance(described, dict) else (described, {})
    return [{name: {**settings, "weight": weight}}]


def _constructor_settings(value: object) -> dict[str, Any]:
    names = inspect.signature(type(value)).parameters
    if not all(hasattr(value, name) for name in names):
        raise _UnnamedError
    return {name: _described(getattr(value, name)) for name in names}


def _import_path(target: Any) -> str:
    name, module = getattr(target, "__qualname__", "<"), sys.modules.get(target.__module__)
    if target.__module__.startswith(losses.__name__) and name in dir(losses):
        return name
    # Importing a script would run it again.
    if "<" in name or module is None or module.__name__ == "__main__":
        raise _UnnamedError
    return str(_absolute(f"{module.__name__}:{name}", Path(getattr(module, "__file__", None) or ".").parent, False))
