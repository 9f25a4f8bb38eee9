"""CSV and TSV. The file is read twice: once to learn the columns' types, and once to convert them."""

import csv
import logging
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa

from ...errors import DataError
from .columns import check_typed_columns, column_names
from .layout import Layout, dialect, find_layout, without_empty_end
from .numbers import CellColumn
from .options import MAX_ROW_CHARACTERS, ReadOptions
from .text import in_batches, lines, row_too_long

logger = logging.getLogger(__name__)


def read_table(path: Path, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    layout = find_layout(path, options)
    written = [str(name) for name in options.column_names or layout.header]
    names = column_names(written, path)
    check_typed_columns(options.column_types, names, path)
    columns = [CellColumn(name, path, layout.delimiter, options) for name in names]

    notes: Counter[str] = Counter()
    for line_numbers, cells in _batches(path, layout, len(names), options, notes):
        for column, values in zip(columns, cells, strict=True):
            column.observe(values, line_numbers)
    if layout.header_line > 1 and not options.header_line:
        notes[f"lines above the header were left out (`header_line` is {layout.header_line})"] = layout.header_line - 1
    for note, count in notes.items():
        logger.warning("%s: %d %s.", path, count, note)

    kinds = [column.settle() for column in columns]
    # A column with neither a name nor a cell is a spreadsheet's margin.
    kept = [i for i, column in enumerate(columns) if written[i].strip() or column.numbers or column.others]
    for _, cells in _batches(path, layout, len(names), options, Counter()):
        yield pa.record_batch({names[i]: columns[i].convert(cells[i], kinds[i]) for i in kept})


def _batches(
    path: Path, layout: Layout, width: int, options: ReadOptions, notes: Counter[str]
) -> Iterator[tuple[list[int], list[tuple[str, ...]]]]:
    """The line numbers of a batch of rows, and its cells by column."""
    for batch in in_batches(_rows(path, layout, width, options, notes)):
        yield [line for line, _ in batch], list(zip(*(cells for _, cells in batch), strict=True))


def _rows(
    path: Path, layout: Layout, width: int, options: ReadOptions, notes: Counter[str]
) -> Iterator[tuple[int, tuple[int, list[str]]]]:
    for line, size, cells in _records(path, layout, options):
        filled = without_empty_end(cells)
        if line == layout.header_line:
            continue
        if not filled:
            notes["empty rows were left out"] += 1
        elif width > 1 and filled == layout.header:
            notes["repeats of the header were left out"] += 1
        elif len(filled) > width:
            raise DataError(
                f"{path}, line {line}: the row has {len(filled)} cells, but there are {width} columns "
                f"({layout.header[:8]}). Put quotes around a cell that holds {layout.delimiter!r}, or set "
                "`delimiter` or `header_line`."
            )
        else:
            if len(cells) < width:
                notes["short rows were filled up with empty cells"] += 1
                cells += [""] * (width - len(cells))
            yield size + 16 * width, (line, cells[:width])


def _records(path: Path, layout: Layout, options: ReadOptions) -> Iterator[tuple[int, int, list[str]]]:
    """The first line, length and cells of each record, from the header on."""
    skipped = max(layout.header_line - 1, 0)
    line, size = skipped + 1, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for text in islice(lines(path, options.encoding), skipped, None):
            size += len(text)
            if size > MAX_ROW_CHARACTERS:
                raise row_too_long(path, line)
            yield text

    reader = csv.reader(measured(), **dialect(layout.delimiter, options), skipinitialspace=layout.spaced, strict=True)
    try:
        for cells in reader:
            yield line, size, cells
            line, size = skipped + reader.line_num + 1, 0
    except csv.Error:
        raise DataError(
            f"{path}, line {line}: a cell opens with a quote but doesn't end with one. Double the quotes inside a "
            "quoted cell, or set `quote_char=''` if quotes are ordinary text in this file."
        ) from None
