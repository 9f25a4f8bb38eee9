"""The settings that settle an ambiguous file."""

import codecs
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...errors import SettingError

COLUMN_TYPES = ("text", "int", "float")


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `read_dataset`, which describes them."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quote_char: str = '"'
    header_line: int | None = None
    column_names: Sequence[str] | None = None
    decimal: str | None = None
    column_types: Mapping[str, str] = dataclasses.field(default_factory=dict)
    field: str | None = None

    def __post_init__(self) -> None:
        names, types = self.column_names, self.column_types
        checks = {
            "encoding": (self.encoding is None or _is_encoding(self.encoding), "an encoding such as 'cp1252'"),
            "delimiter": (self.delimiter is None or _is_mark(self.delimiter), "one ASCII character"),
            "quote_char": (self.quote_char == "" or _is_mark(self.quote_char), "one ASCII character, or ''"),
            "header_line": (self.header_line is None or _is_line(self.header_line), "a line number, from 1"),
            "column_names": (names is None or isinstance(names, list | tuple), "a list of names"),
            "decimal": (self.decimal in (None, ".", ","), "'.' or ','"),
            "column_types": (
                isinstance(types, Mapping) and all(kind in COLUMN_TYPES for kind in types.values()),
                f"a mapping from column names to one of {', '.join(COLUMN_TYPES)}",
            ),
        }
        for name, (valid, expected) in checks.items():
            if not valid:
                raise SettingError(f"`{name}` is {getattr(self, name)!r}, but must be {expected}.")


def _is_mark(value: object) -> bool:
    return isinstance(value, str) and len(value) == 1 and value.isascii() and value not in "\0\r\n"


def _is_line(value: object) -> bool:
    return isinstance(value, int) and value >= 1


def _is_encoding(value: object) -> bool:
    try:
        codecs.lookup(str(value))
    except LookupError:
        return False
    return True
