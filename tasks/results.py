"""What `predict` found, as rows, and as a file with the input rows beside it."""

import csv
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from openpyxl.cell import WriteOnlyCell

from ..errors import DataError, SettingError

_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS, _EXACT_INTEGERS = 2**20, 2**14, 2**15 - 1, 10**15
_is_formula = re.compile(r"(?s)[=@\t\r].*|[-+](?!\d*\.?\d*\Z).*").fullmatch
# XML can't hold these characters. Excel writes them as `_x001B_`, and so has to escape text of that form too.
_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def by_row(result: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """`{"predictions": [...], "scores": [...]}` as rows of `{"prediction": ..., "score": ...}`, in Python's types."""
    names = [name if name == "shares" else name.removesuffix("s") for name in result]
    columns = [zip(*values, strict=True) if isinstance(values, tuple) else values for values in result.values()]
    return (dict(zip(names, map(_plain, row), strict=True)) for row in zip(*columns, strict=True))


def check_output(output: str | os.PathLike[str], inputs: Iterable[object]) -> Path:
    """The file to write. It is checked before the work, so that none is lost."""
    path = Path(output).expanduser()
    if path.suffix.lower() not in _WRITERS:
        raise SettingError(f"`output` is {str(path)!r}, but must end in one of {', '.join(_WRITERS)}.")
    for source in (os.path.expanduser(each) for each in inputs if isinstance(each, str | os.PathLike)):
        if path.exists() and os.path.exists(source) and path.samefile(source):
            raise SettingError(f"`output` is {str(path)!r}, which holds the data. Choose another name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_results(path: Path, inputs: Any, result: Mapping[str, Any]) -> None:
    """Write `inputs`, a data set or a list of rows, with `result` beside them. An earlier file stays until then."""
    columns, rows = _input_columns(inputs), list(by_row(result))
    has_inputs = bool(columns)
    # What concerns the whole row comes before what concerns each of a table's columns.
    for name in sorted(rows[0], key=lambda name: isinstance(rows[0][name], dict)):
        parts = {name: [row[name] for row in rows]}
        if isinstance(rows[0][name], dict):
            parts = {f"{key}_{name.removesuffix('s')}": [row[name][key] for row in rows] for key in rows[0][name]}
        for title, values in parts.items() if name != "id" or not has_inputs else ():
            while title in columns:
                title = f"predicted_{title}"
            columns[title] = _array(values)
    with TemporaryDirectory(dir=path.parent, prefix=".writing-") as folder:
        _WRITERS[path.suffix.lower()](pa.table(columns), Path(folder, path.name))
        os.replace(Path(folder, path.name), path)


def _input_columns(inputs: Any) -> dict[str, Any]:
    """An image is named by its path. Rows that are bare arrays or pictures have no columns."""
    if isinstance(inputs, datasets.Dataset):
        table = inputs.with_format("arrow")[:]
        columns = {name: table[name].combine_chunks() for name in table.column_names}
        for name, feature in inputs.features.items():
            if isinstance(feature, datasets.Image | datasets.Audio):
                columns[name] = columns[name].field("path")
            elif isinstance(feature, datasets.ClassLabel):
                columns[name] = _array(
                    [None if n is None or n < 0 else feature.names[n] for n in table[name].to_pylist()]
                )
        return columns
    rows = [{"input": row} if isinstance(row, str | list | os.PathLike) else row for row in inputs]
    names = dict.fromkeys(name for row in rows if isinstance(row, Mapping) for name in row)
    return {str(name): _array([_plain(row.get(name)) for row in rows]) for name in names}


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value


def _array(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array([None if value is None else str(_cell(value)) for value in values])


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _cells(table: pa.Table) -> Iterator[list[Any]]:
    batches = (zip(*(column.to_pylist() for column in batch), strict=True) for batch in table.to_batches(1024))
    return chain([table.column_names], ([*map(_cell, row)] for row in chain.from_iterable(batches)))


def _write_csv(table: pa.Table, path: Path) -> None:
    # Without the byte-order mark, Excel takes the file for cp1252. It runs a formula even inside quotes.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(
            [f"'{cell}" if isinstance(cell, str) and _is_formula(cell) else cell for cell in row]
            for row in _cells(table)
        )


def _write_workbook(table: pa.Table, path: Path) -> None:
    longest = max(len(cell) for row in _cells(table) for cell in row if isinstance(cell, str))
    if len(table) >= _SHEET_ROWS or table.num_columns > _SHEET_COLUMNS or longest > _CELL_CHARACTERS:
        raise DataError(
            f"The results have {len(table):,} rows, {table.num_columns:,} columns and a cell of {longest:,} "
            "characters, which is more than a sheet holds. Write a `.csv` or `.parquet` file."
        )
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Results")

    def stored(value: Any) -> Any:
        if not isinstance(value, str) and not (isinstance(value, int) and abs(value) >= _EXACT_INTEGERS):
            return value
        cell = WriteOnlyCell(sheet, _ESCAPED.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value)))
        cell.data_type = "s"  # openpyxl would take `=A1` for a formula, and `#N/A` for an error.
        return cell

    for row in _cells(table):
        sheet.append([stored(value) for value in row])
    book.save(path)


_WRITERS: dict[str, Any] = {".csv": _write_csv, ".xlsx": _write_workbook, ".parquet": pq.write_table}
