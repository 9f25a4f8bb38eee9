"""JSON and JSON Lines. Either may hold an array of rows, or one row after another."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from ...errors import DataError
from .columns import KNOWN_COLUMNS, TEXT_COLUMNS, check_typed_columns, column_names
from .options import MAX_ROW_CHARACTERS, MAX_ROW_DEPTH, ReadOptions
from .text import BATCH_SIZE, in_batches, open_text, row_too_long

Located = tuple[int, int, Any]
"""A value's length in characters, the line on which it starts, and the value."""

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_UNFIT = (pa.ArrowException, OverflowError, TypeError, ValueError)


def read_records(path: Path, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    kinds: dict[str, pa.DataType] = {}
    for batch in in_batches(_rows(path, options)):
        for name in dict.fromkeys(name for _, row in batch for name in row):
            kinds[name] = _widen(kinds.get(name, pa.null()), name, batch, path, options)
    for name, kind in kinds.items():
        if _is_deeper(kind, MAX_ROW_DEPTH):
            raise DataError(f"{path}: {name!r} is nested too deeply. The limit is {MAX_ROW_DEPTH} levels.")
    check_typed_columns(options.column_types, list(kinds), path)
    for batch in in_batches(_rows(path, options)):
        yield pa.record_batch({name: pa.array(_cells(batch, name, options), kind) for name, kind in kinds.items()})


def _is_deeper(kind: pa.DataType, levels: int) -> bool:
    return levels < 0 or any(_is_deeper(kind.field(i).type, levels - 1) for i in range(kind.num_fields))


def _cells(batch: list[tuple[int, dict[str, Any]]], name: str, options: ReadOptions) -> list[Any]:
    values = [row.get(name) for _, row in batch]
    asked = options.column_types.get(name)
    if asked in ("int", "float"):
        return [None if value in (None, "") else (int if asked == "int" else float)(str(value)) for value in values]
    if asked or name in TEXT_COLUMNS:
        return [json.dumps(value) if isinstance(value, int | float) else value for value in values]
    return values


def _widen(
    kind: pa.DataType, name: str, batch: list[tuple[int, dict[str, Any]]], path: Path, options: ReadOptions
) -> pa.DataType:
    """The type that holds both `kind` and this batch of the column."""
    try:
        schemas = [pa.schema({name: each}) for each in (kind, pa.array(_cells(batch, name, options)).type)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _UNFIT as error:
        if len(batch) == 1:
            line, row = batch[0]
            raise DataError(
                f"{path}, line {line}: {name!r} is {row[name]!r:.60}, which doesn't fit with the rows above or "
                f"with any column type ({error}). Give every row the same kind of value, or set `column_types`."
            ) from None
    for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
        kind = _widen(kind, name, half, path, options)
    return kind


def _rows(path: Path, options: ReadOptions) -> Iterator[tuple[int, tuple[int, dict[str, Any]]]]:
    with open_text(path, options.encoding) as stream:
        scanner = _Scanner(stream, path)
        values = scanner.values()
        first = list(islice(values, 2))
        if options.field or (len(first) == 1 and options.format == "json" and not scanner.is_array):
            values = _unwrapped(first, path, options.field)
        else:
            values = chain(first, values)
        names: dict[tuple[str, ...], list[str]] = {}
        for size, line, value in values:
            row = {"text": value} if isinstance(value, str) else value
            if not isinstance(row, dict):
                raise DataError(f'{path}, line {line}: {row!r:.60} isn\'t a row. Write it as {{"column": value}}.')
            if (keys := tuple(row)) not in names:
                names = {keys: column_names(keys, path)}
            yield size, (line, dict(zip(names[keys], row.values(), strict=True)))


def _unwrapped(values: list[Located], path: Path, field: str | None) -> Iterator[Located]:
    """The rows of a file that is one object: under one of its keys, by column, or the object itself."""
    size, line, whole = values[0] if len(values) == 1 else (0, 0, None)
    members = whole if isinstance(whole, dict) else {}
    tables = [
        key
        for key, value in members.items()
        if isinstance(value, list) and value and isinstance(value[0], dict) and key not in KNOWN_COLUMNS
    ]
    if field is not None and not isinstance(members.get(field), list):
        raise DataError(f"{path} isn't one object with a list under {field!r}. Correct `field`, or leave it out.")
    if field is None and len(tables) > 1:
        raise DataError(f"{path} holds rows under each of {tables}. Choose one with `field`.")
    key = tables[0] if field is None and tables else field
    alone: list[Any] = [whole]
    rows = (_by_column(members) or alone) if key is None else members[key]
    return ((size // len(rows), line, row) for row in rows)


def _by_column(members: dict[str, Any]) -> list[dict[str, Any]]:
    """Rows from `{"text": [...]}`, or from pandas' `{"text": {"0": ...}}`. Empty if it is neither."""
    columns = [
        list(value.values()) if isinstance(value, dict) and all(map(str.isdigit, value)) else value
        for value in members.values()
    ]
    if not columns or not all(
        isinstance(column, list) and column and len(column) == len(columns[0]) for column in columns
    ):
        return []
    rows = [dict(zip(members, cells, strict=True)) for cells in zip(*columns, strict=True)]
    # One chat, or one row of token ids, is made of lists too.
    return rows if all(isinstance(rows[0][key], list) for key in members.keys() & {"messages", "input_ids"}) else []


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return members


class _Scanner:
    """Yields the values of a stream, or of the array that it is, and holds one at a time."""

    def __init__(self, stream: TextIO, path: Path) -> None:
        self.stream, self.path = stream, path
        self.text, self.position, self.line = "", 0, 1
        self.is_array = False
        self.decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)

    def values(self) -> Iterator[Located]:
        self.is_array = self._peek() == "["
        self.position += self.is_array
        while (start := self._peek()) and not (self.is_array and start == "]"):
            line = self.line
            value, end = self._decode()
            yield end - self.position, line, value
            self._advance(end)
        if self.is_array:
            self.position += len(start)
            if not start:
                raise DataError(f"{self.path} ends before its array is closed. It may have been cut short.")
            if self._peek():
                raise DataError(f'{self.path}, line {self.line}: text follows the array. A row is {{"column": value}}.')

    def _peek(self) -> str:
        """Pass what lies between rows, and return the next character, if any."""
        while True:
            gap = _BETWEEN_ROWS.match(self.text, self.position)
            self._advance(gap.end() if gap else self.position)
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def _advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.position, end)
        self.position = end

    def _read_more(self) -> bool:
        held = len(self.text) - self.position
        if held > MAX_ROW_CHARACTERS:
            raise row_too_long(self.path, self.line)
        more = self.stream.read(min(max(BATCH_SIZE, 3 * held), MAX_ROW_CHARACTERS + 1 - held))
        if more:
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return self.decoder.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16
                if not (may_go_on and self._read_more()):
                    line = self.line + self.text.count("\n", self.position, error.pos)
                    found = self.text[error.pos : error.pos + 30]
                    raise DataError(f"{self.path}, line {line}: invalid JSON ({error.msg}: {found!r}).") from None
            except RecursionError:
                raise DataError(f"{self.path}, line {self.line}: the row is nested too deeply.") from None
            except ValueError as error:
                raise DataError(f"{self.path}, line {self.line}: {error}.") from None
