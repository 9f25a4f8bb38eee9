"""A value from YAML or a shell, as the type that its setting has."""

import enum
import os
import re
import types
import typing
from typing import Any

from ..errors import SettingError
from .config_file import parse_yaml

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
    list: "a list",
}


def type_hints(owner: Any) -> dict[str, Any]:
    """The annotations of a class or function, or none if they name something that isn't imported."""
    try:
        return typing.get_type_hints(owner)
    except (NameError, TypeError):
        return {}


def converted(name: str, value: Any, annotation: Any) -> Any:
    """`value` as one of the plain types in `annotation`. Anything that isn't plain data is left as it is."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    kinds = _kinds(annotation)
    if value is None and type(None) in kinds:
        return None
    if not isinstance(value, str | int | float | list | dict | None) or not kinds & _WORDS.keys() or Any in kinds:
        return value
    if isinstance(value, str):
        if value == "null" and type(None) in kinds:
            return None
        if (parsed := _parsed(value, kinds, name)) is not None:
            value = parsed
    if type(value) in kinds or isinstance(value, enum.Enum) or (type(value) is int and float in kinds):
        return value
    if type(value) is float and int in kinds and value.is_integer():
        return int(value)
    if type(value) in (int, float) and str in kinds and not kinds & {int, float}:
        return str(value)
    if isinstance(value, str | int | float) and list in kinds:
        return [value]
    if value is None and kinds - _WORDS.keys():
        return None
    expected = " or ".join(word for kind, word in _WORDS.items() if kind in kinds)
    raise SettingError(f"`{name}` is {value!r:.60}, but must be {expected}.")


def _parsed(text: str, kinds: set[Any], name: str) -> Any:
    if bool in kinds and text.lower() in _BOOLEANS and (str not in kinds or text.lower() in ("true", "false")):
        return _BOOLEANS[text.lower()]
    if kinds & {int, float} and re.fullmatch(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return parse_yaml(text, name)
    if (dict in kinds and text.startswith("{")) or (list in kinds and text.startswith("[")):
        return parse_yaml(text, name)
    return None


def _kinds(annotation: Any) -> set[Any]:
    origin = typing.get_origin(annotation) or annotation
    if origin in (typing.Union, types.UnionType):
        return set().union(*map(_kinds, typing.get_args(annotation)))
    if origin is typing.Literal:
        return set(map(type, typing.get_args(annotation)))
    if isinstance(origin, type) and issubclass(origin, enum.Enum):
        return {str}
    return {list if origin is tuple else origin}
