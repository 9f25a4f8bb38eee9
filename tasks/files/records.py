"""JSON and JSON Lines. Either may hold an array of rows, or one row after another."""

import json
import re
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...errors import DataError
from .columns import KNOWN_COLUMNS, MISSING, asked_types, column_name, column_names
from .limits import IN_MEMORY, is_sparse, require_within
from .options import ReadOptions

_next_value = re.compile(r"[^\s,]").search
# In one chat, or one row of token ids or of a vector, these are lists too.
_SEQUENCES = {"messages", "input_ids", "features", "prompt_embeds"}


def read_records(text: str, path: Path, options: ReadOptions) -> pa.Table:
    decode, values, end = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode, [], 0
    try:
        while start := _next_value(text, end):
            value, end = decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} isn't valid JSON, was cut short, or is nested past the limit: {error}.") from None
    if options.field or (len(values) == 1 and (options.format == "json" or isinstance(values[0], list))):
        values = _unwrapped(values[0] if len(values) == 1 else {}, path, options.field)
    rows = [{"text": value} if isinstance(value, str) else value for value in values]
    if others := [row for row in rows if not isinstance(row, dict)]:
        raise DataError(f'{path}: {others[0]!r:.60} isn\'t a row. Write it as {{"column": value}}.')
    renamed = cache(lambda *keys: None if (names := column_names(keys, path)) == list(keys) else names)
    rows = [dict(zip(names, row.values(), strict=True)) if (names := renamed(*row)) else row for row in rows]
    types = asked_types(list(dict.fromkeys(chain.from_iterable(rows))), path, options)
    require_within(IN_MEMORY, path, sum(map(len, rows)), columns=len(types), cells=len(rows) * len(types))
    return pa.table({name: _column([row.get(name) for row in rows], name, kind, path) for name, kind in types.items()})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return members


def _column(values: list[Any], name: str, asked: str | None, path: Path) -> pa.Array:
    """Values that fit no one type, or only a mostly empty one, stay JSON, which `datasets` decodes row by row."""
    kinds, is_dense = set(map(type, values)) - {type(None)}, not is_sparse(*_size(values, len(values), path, 0))
    try:
        if asked == "text" and not kinds & {list, dict}:
            values = [json.dumps(value) if isinstance(value, int | float) else value for value in values]
        elif asked in ("int", "float"):
            number = int if asked == "int" else float
            values = [None if value is None or value in MISSING else number(str(value)) for value in values]
        with suppress(pa.ArrowException, OverflowError):
            if is_dense and (asked or bool not in kinds or len(kinds) == 1):  # Arrow would take `true` for 1.0.
                return pa.array(values)
    except ValueError as error:
        raise DataError(f"{path}: a value of {name!r} can't be read ({error!s:.200}). Correct it.") from None
    texts = [None if value is None else json.dumps(value) for value in values]
    # `datasets` can't decode a long integer, and no batch holds numbers beside lists, so those stay text.
    is_text = re.search(r"(?<![.\d])\d{19}", " ".join(filter(None, texts))) or (list in kinds and kinds & {int, float})
    return pa.array(texts, pa.string() if is_text else pa.json_())


def _size(values: list[Any], rows: int, path: Path, depth: int) -> tuple[int, int]:
    """The cells that Arrow needs for `values` in `rows` places, and how many are filled. A type costs about 1,000."""
    require_within(IN_MEMORY, path, levels=depth)
    members = defaultdict(list)
    for key, member in chain.from_iterable([value.items() for value in values if type(value) is dict]):
        members[key].append(member)
    parts = [_size(each, rows, path, depth + 1) for each in members.values()]
    if items := list(chain.from_iterable([value for value in values if type(value) is list])):
        parts.append(_size(items, len(items), path, depth + 1))
    return rows + 1000 + sum(cells for cells, _ in parts), len(values) + sum(filled for _, filled in parts)


def _unwrapped(whole: Any, path: Path, field: str | None) -> list[Any]:
    """The rows of a file that is one value: an array, an object that holds the rows, or a single row."""
    members = whole if isinstance(whole, dict) else {}
    lists = {key: value for key, value in members.items() if isinstance(value, list)}
    if field is not None and field not in lists:
        raise DataError(f"{path} isn't one object with a list under {field!r}. Correct `field`, or leave it out.")
    if {"columns", "data"} <= lists.keys() and all(isinstance(row, list) for row in lists["data"]):
        names = column_names([str(name) for name in lists["columns"]], path)  # pandas' `split` orientation
        return [dict(zip(names, row, strict=True)) if len(row) == len(names) else row for row in lists["data"]]
    tables = [key for key, rows in lists.items() if rows and isinstance(rows[0], dict)]
    if field is None and (not tables or KNOWN_COLUMNS & set(map(column_name, members)) - {"id", "labels", "features"}):
        return whole if isinstance(whole, list) else _by_position(members) or [whole]
    if field is None and len(members) > 1 and tables != ["data"]:
        fix = "Set `field` to the key of its rows, or `format='jsonl'` if it is one row."
        raise DataError(f"{path} may be one row, or hold its rows under one of {tables}. {fix}")
    return lists[field or tables[0]]


def _by_position(members: dict[str, Any]) -> list[Any]:
    """Rows from `{"text": [...]}`, or pandas' `{"text": {"0": ...}}` or `{"0": {"text": ...}}`. Otherwise none."""
    columns = [{str(i): v for i, v in enumerate(each)} if isinstance(each, list) else each for each in members.values()]
    if columns and all(type(each) is dict and each.keys() == columns[0].keys() for each in columns):
        rows = [dict(zip(members, (each[n] for each in columns), strict=True)) for n in columns[0] if n.isdigit()]
        if len(rows) == len(columns[0]) > 0 and all(type(rows[0][key]) is list for key in members.keys() & _SEQUENCES):
            return rows
    return list(members.values()) if all(map(str.isdigit, members)) else []
