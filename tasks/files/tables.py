"""CSV and TSV. Cells are read as text, and a column becomes numbers once all of it has been seen."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError
from .cells import check_quotes, split_cells, without_typed_spaces
from .columns import column_names
from .layout import Layout, find_layout
from .numbers import with_numbers
from .options import ReadOptions

logger = logging.getLogger(__name__)


def read_table(text: str, path: Path, options: ReadOptions) -> pa.Table:
    layout = find_layout(text, path, options)
    written = options.column_names or layout.header
    _note(path, 0 if options.header_line else layout.line - 1, "lines above the header were left out")
    table = _rows(text.split("\n", layout.line - 1)[-1], len(written), layout, path, options.quote_char)
    if options.header_line or not options.column_names:
        table = table.slice(1)
    table = _without(table, [""] * len(written), path, "empty rows")
    if len(written) > 1:
        table = _without(table, layout.header, path, "repeats of the header")
    # A column with neither a name nor a cell is a spreadsheet's margin.
    kept = [position for position, name in enumerate(written) if name.strip() or _is_filled(table[position])]
    return with_numbers(table.rename_columns(column_names(written, path)).select(kept), path, layout.delimiter, options)


def _rows(text: str, width: int, layout: Layout, path: Path, quote: str) -> pa.Table:
    """All the rows in their order, each with `width` cells."""
    text = without_typed_spaces(text, layout.delimiter, quote) if layout.spaced else text
    data = (text if text.endswith("\n") else text + "\n").encode()
    # Checking the quotes takes about as long as parsing, so the two run side by side.
    with ThreadPoolExecutor(1) as pool:
        parsing = pool.submit(split_cells, data, layout.delimiter, quote, width)
        if quote and quote in text:
            check_quotes(data, layout.delimiter, quote, path, layout.line)
    groups = parsing.result()
    tables, names = [], groups[0][1].column_names
    for places, rows in groups:
        for extra in filter(_is_filled, rows.columns[width:]):
            row = layout.line + places.filter(pc.not_equal(pc.utf8_trim_whitespace(extra), ""))[0].as_py()
            raise DataError(
                f"{path}, row {row} has {rows.num_columns} cells, but there are {width} columns ({layout.header[:8]}). "
                f"Put quotes around a cell that holds {layout.delimiter!r}, or set `delimiter` or `header_line`."
            )
        tables.append(pa.table(rows.columns[:width] + [pa.repeat("", len(rows))] * (width - rows.num_columns), names))
    _note(path, sum(len(rows) for _, rows in groups if rows.num_columns < width), "short rows were filled up")
    if len(groups) == 1:
        return tables[0]
    return pa.concat_tables(tables).take(pc.sort_indices(pa.concat_arrays([places for places, _ in groups])))


def _without(table: pa.Table, row: list[str], path: Path, what: str) -> pa.Table:
    same = pa.scalar(True)
    for column, cell in zip(table.columns, row + [""] * table.num_columns, strict=False):
        same = pc.and_(same, pc.equal(pc.utf8_trim_whitespace(column), cell.strip()))
        if not pc.any(same).as_py():
            return table
    _note(path, pc.sum(same).as_py(), f"{what} were left out")
    return table.filter(pc.invert(same))


def _is_filled(cells: pa.ChunkedArray) -> bool:
    return bool(pc.any(pc.not_equal(pc.utf8_trim_whitespace(cells), "")).as_py())


def _note(path: Path, count: int, what: str) -> None:
    if count:
        logger.warning("%s: %d %s.", path, count, what)
