"""Objects from their names in YAML: `NLL`, `{Focal: {gamma: 2}}` or the user's `module:function`."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .. import losses
from ..errors import SettingError, TrainersmithError
from ..losses.base import WeightedSum
from .names import require_known, suggestion
from .values import converted, type_hints

_IMPORT_PATH = re.compile(r"([\w.]+|.+\.py):([A-Za-z_][\w.]*)")


def is_import_path(value: object) -> bool:
    return isinstance(value, str) and _IMPORT_PATH.fullmatch(value) is not None and not os.path.exists(value)


def entries(spec: Any, setting: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each name or object in `spec` with its settings. A spec is a name, `{name: settings}`, or a list of them."""
    if isinstance(spec, list | tuple | set | frozenset):
        for each in spec if isinstance(spec, list | tuple) else sorted(spec, key=str):
            yield from entries(each, setting)
    elif isinstance(spec, dict):
        for name, settings in spec.items():
            if not isinstance(settings, dict | None):
                raise SettingError(
                    f"`{setting}` has `{name}: {settings}`. Write a name, or a name with its settings below it, as in "
                    "`Focal: {gamma: 2}`."
                )
            yield name, dict(settings or {})
    elif spec is not None:
        yield spec, {}


@dataclass
class Builder:
    """Builds what the user named. Nothing else in the library imports a module by a name that it was given.

    Args:
        given: The user's own settings. Only a path that is among them is imported, so a string from a model, adapter
            or checkpoint folder can't run code, whatever route it takes to get here.
        folder: Searched for modules after the working folder.
    """

    given: Any
    folder: Path | None = None

    def imported(self, path: str) -> Any:
        if not _IMPORT_PATH.fullmatch(path) or path not in _strings_in(self.given):
            raise SettingError(f"{path!r} isn't imported, because it isn't a `module:name` in your own settings.")
        module_name, _, attributes = path.rpartition(":")
        folders = [Path.cwd(), *([self.folder] if self.folder else [])]
        if module_name.endswith(".py"):
            file = Path(module_name)
            folders, module_name = [folder / file.parent for folder in folders], file.stem
        elif module_name.startswith("trainersmith."):
            # A preset names our own classes. The working folder may be a downloaded model, so it stays off the path.
            folders = []
        # The folders stay on the path, because data loader workers import the module again.
        sys.path[:0] = [str(folder) for folder in folders if str(folder) not in sys.path]
        importlib.invalidate_caches()
        try:
            found: Any = importlib.import_module(module_name)
        except ImportError as error:
            searched = f" Looked in {folders[0]} too." if folders else ""
            raise SettingError(f"{path!r} can't be imported: {error}.{searched}") from error
        for name in attributes.split("."):
            if not hasattr(found, name):
                public = [each for each in dir(found) if not each.startswith("_")]
                raise SettingError(f"{path!r} can't be imported: there is no {name!r}. {suggestion(name, public)}")
            found = getattr(found, name)
        return found

    def named(self, name: Any, known: Mapping[str, Any], setting: str) -> Any:
        if is_import_path(name):
            return self.imported(name)
        if not isinstance(name, str):
            return name
        if matches := [value for key, value in known.items() if _plain(key) == _plain(name)]:
            return matches[0]
        hint = f"{suggestion(name, known)} Name your own as `module:function`.".strip()
        raise SettingError(f"`{setting}` names {name!r}, which isn't known. {hint}")

    def one(self, name: Any, settings: Mapping[str, Any], known: Mapping[str, Any], setting: str) -> Any:
        """A class is instantiated with `settings`, and a function has them bound."""
        target = self.named(name, known, setting)
        if isinstance(target, type):
            return self.call(target, settings)
        if not settings:
            return target
        bound = partial(target, **self._keywords(target, settings))
        bound.__name__ = getattr(target, "__name__", setting)  # type: ignore[attr-defined]  # its name in the logs
        return bound

    def several(self, spec: Any, setting: str) -> list[Any]:
        return [self.one(name, settings, {}, setting) for name, settings in entries(spec, setting)]

    def call(self, target: Callable[..., Any], settings: Mapping[str, Any]) -> Any:
        keywords = self._keywords(target, settings)
        try:
            return target(**keywords)
        except TrainersmithError:
            raise
        except (TypeError, ValueError) as error:
            raise SettingError(f"{target.__name__} can't be built from {dict(settings)!r:.200}: {error}") from error

    def loss(self, spec: Any, load_teacher: Callable[[str], Any]) -> Any:
        """The sum of the losses in `spec`, each scaled by its setting `weight`."""
        known = {name: getattr(losses, name) for name in dir(losses) if name[0].isupper()}
        known = {name: loss for name, loss in known.items() if name not in ("Loss", "Term")}
        parts = []
        for name, settings in entries(spec, "loss"):
            weight = converted("weight", settings.pop("weight", 1.0), float)
            if isinstance(teacher := settings.get("teacher"), str) and not is_import_path(teacher):
                settings["teacher"] = load_teacher(teacher)
            parts.append((weight, self.one(name, settings, known, "loss")))
            if not callable(parts[-1][1]):
                raise SettingError(f"`loss` holds {name!r}, but a loss is a function of (outputs, batch).")
        if not parts:
            return None
        return parts[0][1] if len(parts) == 1 and parts[0][0] == 1 else WeightedSum(parts)

    def _keywords(self, target: Callable[..., Any], settings: Mapping[str, Any]) -> dict[str, Any]:
        if not settings:
            return {}
        parameters = inspect.signature(target).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            require_known(settings, parameters, getattr(target, "__name__", repr(target)))
        hints = type_hints(target.__init__ if isinstance(target, type) else target)  # type: ignore[misc]
        return {
            key: self.imported(value) if is_import_path(value) else converted(key, value, hints.get(key, Any))
            for key, value in settings.items()
        }


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple | set | frozenset):
        for each in value.items() if isinstance(value, dict) else value:
            yield from _strings_in(each)


def _plain(name: str) -> str:
    return name.lower().replace("_", "")
