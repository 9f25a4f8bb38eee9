"""JSON and JSON Lines. Either may hold an array of rows, or one row after another."""

import json
import re
from collections import Counter
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...errors import DataError
from .columns import KNOWN_COLUMNS, MISSING, asked_types, column_names
from .options import ReadOptions


def read_records(text: str, path: Path, options: ReadOptions) -> pa.Table:
    # No JSON string holds a line break, so a comma at each one between two values makes the file one array.
    listed = re.sub(r'([}"])[ \t]*\n(?=\s*[{"])', r"\1,\n", text).rstrip().rstrip(",")
    if listed.endswith("]"):
        listed = listed[:-1].rstrip(", \t\n") + "]"  # People often type a comma after the last row.
    try:
        values = json.loads(f"[{listed}]", object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} isn't valid JSON, or was cut short: {error}.") from None
    if options.field or (len(values) == 1 and (options.format == "json" or isinstance(values[0], list))):
        values = _unwrapped(values[0] if len(values) == 1 else {}, path, options.field)

    names = cache(lambda *keys: column_names(keys, path))
    rows = [{"text": value} if isinstance(value, str) else value for value in values]
    for place, row in enumerate(rows):
        if not isinstance(row, dict):
            raise DataError(f'{path}: {row!r:.60} isn\'t a row. Write it as {{"column": value}}.')
        rows[place] = dict(zip(names(*row), row.values(), strict=True))
    types = asked_types(list(dict.fromkeys(chain.from_iterable(rows))), path, options)
    return pa.table({name: _column([row.get(name) for row in rows], name, kind, path) for name, kind in types.items()})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return members


def _column(values: list[Any], name: str, asked: str | None, path: Path) -> pa.Array:
    try:
        if asked == "text":
            values = [json.dumps(value) if isinstance(value, int | float) else value for value in values]
        elif asked:
            number = int if asked == "int" else float
            values = [None if value is None or value in MISSING else number(str(value)) for value in values]
        return pa.array(values)
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        advice = "Give every row the same kind of value, or set `column_types`."
        raise DataError(f"{path}: the values of {name!r} fit no one type ({error!s:.200}). {advice}") from None


def _unwrapped(whole: Any, path: Path, field: str | None) -> list[Any]:
    """The rows of a file that is one value: an array, an object that holds the rows, or a single row."""
    members = whole if isinstance(whole, dict) else {}
    lists = {key: value for key, value in members.items() if isinstance(value, list)}
    if field is not None and field not in lists:
        raise DataError(f"{path} isn't one object with a list under {field!r}. Correct `field`, or leave it out.")
    if {"columns", "data"} <= lists.keys() and all(isinstance(row, list) for row in lists["data"]):
        names = column_names([str(name) for name in lists["columns"]], path)  # pandas' `split` orientation
        return [dict(zip(names, row, strict=True)) if len(row) == len(names) else row for row in lists["data"]]
    tables = [key for key, rows in lists.items() if rows and isinstance(rows[0], dict) and key not in KNOWN_COLUMNS]
    if field is None and len(tables) > 1:
        raise DataError(f"{path} holds rows under each of {tables}. Choose one with `field`.")
    if field or tables:
        return lists[field or tables[0]]
    return whole if isinstance(whole, list) else _by_column(members) or _by_index(members) or [whole]


def _by_column(members: dict[str, Any]) -> list[Any]:
    """Rows from `{"text": [...]}`, or from pandas' `{"text": {"0": ...}}`. Empty if it is neither."""
    columns = [{str(i): v for i, v in enumerate(each)} if isinstance(each, list) else each for each in members.values()]
    if not columns or not all(_is_numbered(column) and column.keys() == columns[0].keys() for column in columns):
        return []
    rows = [{name: column[index] for name, column in zip(members, columns, strict=True)} for index in columns[0]]
    # One chat, or one row of token ids, is made of lists too.
    return rows if all(isinstance(rows[0][key], list) for key in members.keys() & {"messages", "input_ids"}) else []


def _by_index(members: dict[str, Any]) -> list[Any]:
    """Rows from pandas' `{"0": {"text": ...}}`."""
    return list(members.values()) if _is_numbered(members) else []


def _is_numbered(value: object) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(str.isdigit, value))
