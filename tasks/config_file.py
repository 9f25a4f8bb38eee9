"""Reading YAML: safely, within limits, and with numbers and words meaning what they look like."""

import re
from pathlib import Path
from typing import Any

import yaml

from ..errors import DataError, SettingError
from .files.text import find_encoding, open_text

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
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise SettingError(f"{path} is larger than the limit of {MAX_CONFIG_BYTES:,} bytes for a config.")
        with open_text(path, find_encoding(path)) as stream:
            text = stream.read(MAX_CONFIG_BYTES)
    except OSError as error:
        raise SettingError(f"The config {str(path)!r} can't be read: {error.strerror or error}.") from None
    except DataError:
        raise SettingError(f"The config {str(path)!r} isn't text. Save it as UTF-8.") from None
    settings = parse_yaml(text, str(path))
    if not isinstance(settings, dict | None):
        raise SettingError(f"{path} must hold `key: value` lines, but holds {settings!r:.60}.")
    return {str(key): value for key, value in (settings or {}).items()}


def parse_yaml(text: str, source: str) -> Any:
    try:
        _check_limits(text, source)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f"{source}, line {error.problem_mark.line + 1}" if error.problem_mark else source
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise SettingError(f"{where}: invalid YAML ({error.problem}).{hint}") from None
    except SettingError:
        raise
    except (
        yaml.YAMLError,
        ValueError,
        LookupError,
        AttributeError,
    ) as error:  # the last three, from `!!int x` and the like
        raise SettingError(f"{source}: invalid YAML ({error}).") from None


def dump_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _check_limits(text: str, source: str) -> None:
    """Measure the document from its events, before anything is built."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the values and levels that an alias stands for
    open_nodes: list[tuple[str | None, int]] = []
    deepest = [0]
    values = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            deepest.append(len(open_nodes))
            anchors[event.anchor] = (MAX_CONFIG_VALUES, 0)  # inside itself, it would never end
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), reached = open_nodes.pop(), deepest.pop()
            anchors[anchor] = (values - before, reached - len(open_nodes))
            deepest[-1] = max(deepest[-1], reached)
        elif isinstance(event, yaml.AliasEvent):
            size, levels = anchors.get(event.anchor, (1, 0))
            values += size
            deepest[-1] = max(deepest[-1], len(open_nodes) + levels)
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        if deepest[-1] > MAX_CONFIG_DEPTH:
            raise SettingError(f"{source} is nested deeper than the limit of {MAX_CONFIG_DEPTH} levels.")
        if values > MAX_CONFIG_VALUES:
            raise SettingError(f"{source} is over the limit of {MAX_CONFIG_VALUES:,} values, with aliases expanded.")
