"""From rows of cells to a table. A row is left out only where the file shows that it isn't data, and is counted."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from statistics import multimode

import numpy as np
import pyarrow as pa

from ...errors import DataError
from .columns import KNOWN_COLUMNS, MISSING, column_name, column_names
from .limits import IN_MEMORY, require_within
from .options import ReadOptions

logger = logging.getLogger(__name__)

Row = tuple[int, list[str]]
"""The line, from 1, on which a row starts, and its cells."""
TOP_ROWS = 300

_is_number = re.compile(r"[-+−(]?[$€£¥]?[\d.,\s]*\d([eE][-+]?\d+)?\s?[$€£¥%)]?").fullmatch
_SUMMARY = r"(?i)((grand |sub-?)?total[se]?|totaal|sum(me)?|gesamt|average|mean|итого|合计)( ?\(.*\))?:?"


def table_of(rows: Iterator[Row], path: Path, options: ReadOptions) -> tuple[pa.Table, dict[str, int]]:
    """The columns as strings, and each one's place in a row. `rows` start at `header_line`, if that is set."""
    top = list(islice(rows, TOP_ROWS))
    filled = {line: cells for line, row in top if (cells := _trimmed(row))}
    if not filled or options.header_line not in (None, min(filled)):
        raise DataError(f"{path} has no rows" + (f" on line {options.header_line}." if options.header_line else "."))
    start = options.header_line or (0 if options.column_names else _header_line(filled, top, path))
    written = list(options.column_names or filled[start])
    counts = Counter({"lines above the header were left out": max(start - top[0][0], 0)})
    body = chain((row for row in top if row[0] > start), rows)
    columns = _columns(body, filled.get(start, written), len(written), path, counts)
    # A column with neither a name nor a cell is a spreadsheet's margin.
    places = {x: n for n, x in enumerate(column_names(written, path)) if written[n] or _trimmed(columns[n].tolist())}
    table = pa.table({name: columns[n] for name, n in places.items()})
    if options.footer_rows is None:
        _refuse_totals(table, path)
    counts["rows at the end were left out"] = footer = min(options.footer_rows or 0, len(table))
    for what, count in (+counts).items():
        logger.warning("%s: %d %s.", path, count, what)
    return table[: len(table) - footer], places


def _header_line(rows: dict[int, list[str]], top: list[Row], path: Path) -> int:
    """The first row's, unless a later row shows in two ways that what is above it is a title."""
    start, width = min(rows), max(multimode(map(len, rows.values())))
    units = [*rows][1:2] if len(rows[start]) >= width else []  # A row of units may be mostly empty.
    for line in [n for n, cells in rows.items() if (len(cells) >= width or n in units) and cells != rows[start]][:3]:
        cells, above = rows[line], [row for n, row in rows.items() if n < line]
        columns = zip(cells, *[row for n, row in rows.items() if n > line and len(row) >= width][:5], strict=False)
        heads = any(name not in MISSING and below and all(map(_is_number, below)) for name, *below in columns)
        is_title = width > 1 and all(len(row) == 1 for row in above)
        is_named = not any(map(_is_number, cells)) and (heads or _known(cells) > (0 if is_title else _known(above[0])))
        is_apart = any(n == line - 1 and n not in rows for n, _ in top)
        if is_title + is_apart + is_named >= 2 and sum(len(row) >= width for row in above) <= 1:
            start = line
            break
        if is_title or (is_named and (is_apart or len(above) == 1)):
            fix = "Set `header_line`, and remove any row of units. For one column, set `delimiter` to an unused one."
            raise DataError(f"{path}: line {start} and line {line} ({cells!r:.80}) could each be the header. {fix}")
    named = [cell for cell in rows[start] if cell]
    is_from_pandas = len(named) > 1 and named == [*map(str, range(len(named)))]
    if 2 * len([*filter(_is_number, named)]) >= len(named) and not _known(named) and not is_from_pandas:
        fix = f"Name the columns with `column_names`, or set `header_line={start}` if it is the header."
        raise DataError(f"{path}, line {start}: {named[:5]} looks like data, not a header. {fix}")
    return start


def _columns(rows: Iterable[Row], header: list[str], width: int, path: Path, counts: Counter[str]) -> list[pa.Array]:
    chunks, cells, count, filled = [], list[str](), 0, 0
    for line, row in rows:
        if (not row or row[0].strip() in ("", header[0])) and _trimmed(row) in ([], header if width > 1 else []):
            counts["repeats of the header were left out" if _trimmed(row) else "empty rows were left out"] += 1
            continue
        count, filled = count + 1, filled + len(row)
        if len(row) > width and _trimmed(row[width:]):
            fix = "Put quotes around a cell that holds the delimiter, or set `delimiter` or `header_line`."
            raise DataError(f"{path}, line {line} has {len(row)} cells, but there are {width} columns. {fix}")
        if len(row) != width:
            counts["short rows were filled up"] += len(row) < width
            row = row[:width] + [""] * (width - len(row))
        cells += row
        if len(cells) >= 2**18 or count == 1:
            require_within(IN_MEMORY, path, filled, columns=width, cells=count * width)
            chunks.append(pa.array(cells, pa.large_string()))
            cells.clear()
    by_row = pa.concat_arrays([*chunks, pa.array(cells, pa.large_string())])
    return [by_row.take(np.arange(n, len(by_row), width)).cast(pa.string()) for n in range(width)]


def _refuse_totals(table: pa.Table, path: Path) -> None:
    """Refuse one of the last rows that holds a number, and is the first to be named by a word like `Total`."""
    for place in range(max(len(table) - 4, 1), len(table)):
        row = [column[place].as_py().strip() for column in table]
        n = next((n for n, cell in enumerate(row) if cell and not _is_number(cell)), 0)
        is_first = re.fullmatch(_SUMMARY, row[n]) and table[n].index(table[n][place]).as_py() == place
        if is_first and any(map(_is_number, row)):
            fix = f"Set `footer_rows={len(table) - place}` to end the table above it, or `footer_rows=0` if it is data."
            raise DataError(f"{path}: the row {row!r:.200} looks like totals. {fix}")


def _trimmed(cells: list[str]) -> list[str]:
    """Without the spaces around each cell, or the empty cells at the end."""
    return [cell.strip() for cell in cells[: max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)]]


def _known(cells: list[str]) -> int:
    return sum(column_name(cell) in KNOWN_COLUMNS for cell in cells)
