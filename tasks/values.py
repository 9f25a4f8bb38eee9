"""A value from YAML or a shell, as the type that its setting has."""

import enum
import os
import re
import typing
from contextlib import suppress
from functools import reduce
from operator import or_
from types import NoneType, UnionType
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ..errors import SettingError
from .config_file import parse_yaml

_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_LOOKS = {
    bool: re.compile("(?i)true|false"),
    int: _NUMBER,
    float: _NUMBER,
    dict: re.compile(r"(?s)\{.*"),
    list: re.compile(r"(?s)\[.*"),
}
_WORDS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
    list: "a list",
    bool: "true or false",
}


def type_hints(owner: Any) -> dict[str, Any]:
    """The annotations of a class or function, or none if they name something that isn't imported."""
    try:
        return typing.get_type_hints(owner)
    except (NameError, TypeError):
        return {}


def converted(name: str, value: Any, annotation: Any) -> Any:
    """`value` as one of the plain types in `annotation`. Anything that isn't plain data is left as it is."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    kinds = _kinds(annotation)
    plain = {kind: kinds[kind] for kind in _WORDS if kind in kinds}
    if isinstance(value, enum.Enum) or not isinstance(value, (*_WORDS, NoneType)) or not plain or Any in kinds:
        return value
    if (value is None and kinds.keys() - plain) or (value == "null" and NoneType in kinds):
        return None
    # A shell gives only text. Where the setting takes what the text looks like, that is what was meant.
    for kind, pattern in _LOOKS.items():
        if kind in kinds and isinstance(value, str) and pattern.fullmatch(value):
            value = parse_yaml(value.lower() if kind is bool else value, name)
    # pydantic would take True for 1, but it comes from an option whose value was forgotten.
    if bool in kinds or not isinstance(value, bool):
        adapter = TypeAdapter[Any](reduce(or_, plain.values()), config=ConfigDict(coerce_numbers_to_str=True))
        for reading in [value, [value]] if isinstance(value, str | int | float) else [value]:
            with suppress(ValidationError):
                return adapter.validate_python(reading)
    raise SettingError(f"`{name}` is {value!r:.60}, but must be {' or '.join(map(_WORDS.__getitem__, plain))}.")


def _kinds(annotation: Any) -> dict[Any, Any]:
    """The types that `annotation` allows, each with the type that pydantic converts it to."""
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (typing.Union, UnionType, typing.Literal):
        members = map(type, arguments) if origin is typing.Literal else arguments
        return {kind: target for member in members for kind, target in _kinds(member).items()}
    if isinstance(origin, type) and issubclass(origin, enum.Enum):
        return {str: str}
    if origin in (list, tuple):
        return {list: annotation if annotation in (list[int], list[float]) else list}
    # A whole number stays one where a float is asked for, because `TrainingArguments` tells steps from ratios.
    return {origin: int | float if origin is float else origin}
