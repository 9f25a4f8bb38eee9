"""Reading YAML: safely, within limits, and with numbers and words meaning what they look like."""

import re
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml

from ..errors import DataError, SettingError
from .files.text import decoded

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_DEPTH = 32
MAX_CONFIG_VALUES = 50_000
"""Counted with every alias expanded."""

_TAG = "tag:yaml.org,2002:"
# As in YAML 1.2: `1e-4` is a number, and `no`, `1:30`, `007` and dates are text.
_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,30})",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that `_Loader` would take for a number."""


_Loader.yaml_implicit_resolvers = {}
for _name, _pattern in _PLAIN_SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z", re.ASCII), None)


def read_config(path: Path) -> dict[str, Any]:
    """The settings in a YAML file."""
    try:
        size = path.stat().st_size
        text = decoded(path.read_bytes(), path) if size <= MAX_CONFIG_BYTES else ""
    except OSError as error:
        raise SettingError(f"The config {str(path)!r} can't be read: {error.strerror or error}.") from None
    except DataError:
        raise SettingError(f"The config {str(path)!r} isn't text. Save it as UTF-8.") from None
    if max(size, len(text)) > MAX_CONFIG_BYTES:
        raise SettingError(f"{path} is larger than the limit of {MAX_CONFIG_BYTES:,} bytes for a config.")
    settings = parse_yaml(text, str(path))
    if not isinstance(settings, dict | None):
        raise SettingError(f"{path} must hold `key: value` lines, but holds {settings!r:.60}.")
    return {str(key): value for key, value in (settings or {}).items()}


def parse_yaml(text: str, source: str) -> Any:
    try:
        _check_limits(yaml.compose(text, _Loader), source)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f"{source}, line {error.problem_mark.line + 1}" if error.problem_mark else source
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise SettingError(f"{where}: invalid YAML ({error.problem}).{hint}") from None
    except RecursionError:
        raise _too_deep(source) from None
    except SettingError:
        raise
    # PyYAML raises the last three for a value that doesn't fit its tag, such as `!!int x`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        raise SettingError(f"{source}: invalid YAML ({error}).") from None


def dump_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _check_limits(root: yaml.Node | None, source: str) -> None:
    """Walk the document a level at a time before anything is built, because aliases can make a small file huge."""
    level, room = [root], MAX_CONFIG_VALUES - 1
    for _ in range(MAX_CONFIG_DEPTH + 1):
        level = list(islice(chain.from_iterable(map(_children, level)), room + 1))
        if (room := room - len(level)) < 0:
            raise SettingError(f"{source} is over the limit of {MAX_CONFIG_VALUES:,} values, with aliases expanded.")
    if level:
        raise _too_deep(source)


def _children(node: yaml.Node | None) -> Iterable[Any]:
    if isinstance(node, yaml.MappingNode):
        return chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()


def _too_deep(source: str) -> SettingError:
    return SettingError(
        f"{source} is nested deeper than the limit of {MAX_CONFIG_DEPTH} levels, with aliases expanded."
    )
