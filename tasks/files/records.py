"""JSON and JSON Lines. Either may hold an array of rows, or one row after another."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...errors import DataError
from .columns import KNOWN_COLUMNS, TEXT_COLUMNS, check_typed_columns, column_names
from .numbers import MISSING
from .options import MAX_ROW_DEPTH, ReadOptions
from .spool import spooled

BATCH_ROWS = 512

_ROW_START = re.compile(r"[^\s,]")
_ROW_ON_A_LINE = re.compile(r'\s*(\{.+\}|".*"),?[ \t]*\n')
_UNFIT = (pa.ArrowException, OverflowError, TypeError, ValueError)


def read_records(blocks: Iterable[str], path: Path, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    kinds: dict[str, pa.DataType] = {}
    rows = _rows(iter(blocks), path, options)
    tables = spooled(_table(batch, kinds, path, options) for batch in iter(lambda: list(islice(rows, BATCH_ROWS)), []))
    check_typed_columns(options.column_types, list(kinds), path)
    schema = pa.schema(kinds)
    for table in tables:
        # Arrow's own cast breaks on nested nulls, so a batch with narrower types is built again from its values.
        is_final = table.schema == schema
        yield from (table if is_final else pa.Table.from_pylist(table.to_pylist(), schema)).to_batches()


def _rows(blocks: Iterator[str], path: Path, options: ReadOptions) -> Iterator[tuple[int, Any]]:
    """A file with a row on each line is read block by block, and any other is read whole."""
    text, line = next(blocks, ""), 1
    # A `.json` file may be one object on one line, with the rows inside it.
    first_row = _ROW_ON_A_LINE.match(text)
    if first_row and not options.field and (options.format == "jsonl" or text[first_row.end() :].strip()):
        for block in chain([text], blocks):
            yield from _values(block, line, path)
            line += block.count("\n")
        return
    text = "".join([text, *blocks]).rstrip()
    if is_array := text.lstrip().startswith("["):
        if not text.endswith("]"):
            raise DataError(f"{path} opens an array but doesn't end with `]`. It may have been cut short.")
        text = text.replace("[", " ", 1)[:-1]
    values = _values(text, line, path)
    first = list(islice(values, 2))
    if options.field or (len(first) == 1 and options.format == "json" and not is_array):
        line, whole = first[0] if len(first) == 1 else (1, None)
        first = [(line, row) for row in _unwrapped(whole, path, options.field)]
    yield from chain(first, values)


def _values(text: str, line: int, path: Path) -> Iterator[tuple[int, Any]]:
    """The values that follow one another in `text`, which starts on `line`, each with its own line."""
    decode = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False).raw_decode
    start = end = 0
    try:
        while match := _ROW_START.search(text, end):
            line += text.count("\n", start, start := match.start())
            value, end = decode(text, start)
            yield line, value
    except json.JSONDecodeError as error:
        line, found = line + text.count("\n", start, error.pos), text[error.pos : error.pos + 30]
        raise DataError(f"{path}, line {line}: invalid JSON ({error.msg}: {found!r}).") from None
    except RecursionError:
        raise DataError(f"{path}, line {line}: the row is nested too deeply.") from None
    except ValueError as error:
        raise DataError(f"{path}, line {line}: {error}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return members


def _table(batch: list[tuple[int, Any]], kinds: dict[str, pa.DataType], path: Path, options: ReadOptions) -> pa.Table:
    """The batch by column. Each type in `kinds` is widened to hold it."""
    names = lru_cache(lambda keys: tuple(column_names(keys, path)))
    rows = []
    for line, value in batch:
        row = {"text": value} if isinstance(value, str) else value
        if not isinstance(row, dict):
            raise DataError(f'{path}, line {line}: {row!r:.60} isn\'t a row. Write it as {{"column": value}}.')
        rows.append(row if names(keys := tuple(row)) == keys else dict(zip(names(keys), row.values(), strict=True)))

    def column(name: str, values: list[Any]) -> pa.Array:
        array = pa.array(_as_asked(values, options.column_types.get(name, "text" if name in TEXT_COLUMNS else None)))
        schemas = [pa.schema({name: kind}) for kind in (kinds.get(name, pa.null()), array.type)]
        kinds[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        return array

    columns = {}
    for name in dict.fromkeys(chain.from_iterable(rows)):
        values = [row.get(name) for row in rows]
        try:
            columns[name] = column(name, values)
        except _UNFIT as error:
            for (line, _), value in zip(batch, values, strict=True):  # noqa: B007  (the message names the last line)
                try:
                    column(name, [value])
                except _UNFIT:
                    break
            raise DataError(
                f"{path}, line {line}: {name!r} is {value!r:.60}, which doesn't fit with the rows above or with any "
                f"column type ({error}). Give every row the same kind of value, or set `column_types`."
            ) from None
        if _is_deeper(kinds[name], MAX_ROW_DEPTH):
            raise DataError(f"{path}: {name!r} is nested too deeply. The limit is {MAX_ROW_DEPTH} levels.")
    # A table without columns would forget how many rows it has.
    return pa.table({name: columns[name] for name in kinds if name in columns} or {"": pa.nulls(len(rows))})


def _as_asked(values: list[Any], asked: str | None) -> list[Any]:
    if asked == "text":
        return [json.dumps(value) if isinstance(value, int | float) else value for value in values]
    number = int if asked == "int" else float
    return [None if value in (None, *MISSING) else number(str(value)) for value in values] if asked else values


def _is_deeper(kind: pa.DataType, levels: int) -> bool:
    return levels < 0 or any(_is_deeper(kind.field(i).type, levels - 1) for i in range(kind.num_fields))


def _unwrapped(whole: Any, path: Path, field: str | None) -> list[Any]:
    """The rows of a file that is one object: under one of its keys, by column, or the object itself."""
    members = whole if isinstance(whole, dict) else {}
    lists = {key: value for key, value in members.items() if isinstance(value, list)}
    if field is not None:
        if field not in lists:
            raise DataError(f"{path} isn't one object with a list under {field!r}. Correct `field`, or leave it out.")
        return lists[field]
    tables = [key for key, rows in lists.items() if rows and isinstance(rows[0], dict) and key not in KNOWN_COLUMNS]
    if len(tables) > 1:
        raise DataError(f"{path} holds rows under each of {tables}. Choose one with `field`.")
    return lists[tables[0]] if tables else _by_column(members) or [whole]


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
