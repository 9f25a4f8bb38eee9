"""CSV and TSV. Cells are read as text, and a column becomes numbers once all of it has been seen."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import DataError
from .columns import check_typed_columns, column_names
from .layout import Layout, dialect, find_layout, without_empty_end
from .numbers import as_numbers, find_numbers
from .options import MAX_ROW_CHARACTERS, ReadOptions
from .spool import spooled
from .text import row_too_long
from .threads import in_threads

logger = logging.getLogger(__name__)


def read_table(blocks: Iterable[str], path: Path, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_ROW_CHARACTERS))
    layout = find_layout(blocks, path, options)
    written = [str(name) for name in options.column_names or layout.header]
    names = column_names(written, path)
    check_typed_columns(options.column_types, names, path)
    cells = _Cells(path, layout, names, options.quote_char)
    table = pa.concat_tables(spooled(cells.tables(blocks)))
    if layout.header_line > 1 and not options.header_line:
        note = f"lines above the header were left out (`header_line` is {layout.header_line})"
        cells.notes[note] = layout.header_line - 1
    for note, count in cells.notes.items():
        logger.warning("%s: %d %s.", path, count, note)

    # A column with neither a name nor a cell is a spreadsheet's margin.
    columns = {
        name: column
        for name, heading, column in zip(names, written, table.columns, strict=False)
        if heading.strip() or pc.any(pc.match_substring_regex(column, r"[^\s\pZ]")).as_py()
    }
    numbers = find_numbers(columns, table.columns[-1], path, layout.delimiter, options)

    def typed(batch: pa.RecordBatch) -> pa.RecordBatch:
        return pa.record_batch(
            {name: as_numbers(batch[name], *numbers[name]) if name in numbers else batch[name] for name in columns}
        )

    return in_threads(typed, pa.table(columns).to_batches())


class _Cells:
    """Splits blocks of text into a column of strings for each name, and a last column of line numbers."""

    def __init__(self, path: Path, layout: Layout, names: list[str], quote: str) -> None:
        self.path, self.layout, self.names, self.quote = path, layout, names, quote
        self.notes: Counter[str] = Counter()

    def tables(self, blocks: Iterable[str]) -> Iterator[pa.Table]:
        line, rest = 1, ""
        for block, regular in in_threads(lambda block: (block, self._regular(block)), blocks):
            if regular is not None and not rest and line > self.layout.header_line:
                yield regular.append_column("", [np.arange(line, line + len(regular), dtype=np.int64)])
                line += len(regular)
                continue
            text = rest + block
            table, rest = self._irregular(text, line)
            yield table
            line += text.count("\n") - rest.count("\n")
            if len(rest) > MAX_ROW_CHARACTERS:
                raise row_too_long(self.path, line)
        if rest:
            raise self._open_quote(line)

    def _regular(self, text: str) -> pa.Table | None:
        """The block through Arrow's fast parser, provided that each line is one whole row that needs no mending."""
        delimiter, content = self.layout.delimiter, pa.scalar(text.encode())
        if self.layout.spaced or not (delimiter + self.quote).isascii():
            return None
        if self.quote and self.quote in text:
            # Arrow drops stray quotes without a word, so their places are checked first.
            end, quote = re.escape(delimiter) + r"\n", re.escape(self.quote)
            cell = rf"(?:{quote}(?:[^{quote}\n]|{quote}{quote})*{quote}|[^{quote}{end}][^{end}]*|)"
            if not pc.match_substring_regex(content, rf"^{cell}(?:[{end}]{cell})*$").as_py():
                return None
        try:
            table = pyarrow.csv.read_csv(
                content.as_buffer(),
                pyarrow.csv.ReadOptions(column_names=self.names, use_threads=False, block_size=4 * len(text) + 1),
                pyarrow.csv.ParseOptions(delimiter=delimiter, quote_char=self.quote or False, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(self.names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        # Narrow the rows down, a column at a time, to those that are empty or repeat the header.
        suspects = table
        for position, heading in zip(range(table.num_columns), chain(self.layout.header, repeat("")), strict=False):
            cells = pc.utf8_trim_whitespace(suspects.column(position))
            if not (suspects := suspects.filter(pc.is_in(cells, pa.array(["", heading.strip()])))):
                return table
        return None

    def _irregular(self, text: str, first_line: int) -> tuple[pa.Table, str]:
        """The block's rows, mended one by one, and the text of a last row that goes on in the next block."""
        skipped = max(self.layout.header_line - first_line, 0)
        lines = io.StringIO(text).readlines()[skipped:]
        settings = dialect(self.layout.delimiter, self.quote)
        reader = csv.reader(lines, **settings, skipinitialspace=self.layout.spaced, strict=True)
        rows, done = {}, 0
        try:
            for cells in reader:
                line, done = first_line + skipped + done, reader.line_num
                if line != self.layout.header_line and (row := self._mended(cells, line)):
                    rows[line] = row
        except csv.Error:
            if reader.line_num < len(lines):
                raise self._open_quote(first_line + skipped + done) from None
        columns = [pa.array([row[i] for row in rows.values()], pa.string()) for i in range(len(self.names))]
        return pa.table([*columns, pa.array(rows, pa.int64())], [*self.names, ""]), "".join(lines[done:])

    def _mended(self, cells: list[str], line: int) -> list[str]:
        """The row with one cell for each column, or nothing if it is left out."""
        filled, width = without_empty_end(cells), len(self.names)
        if not filled or (width > 1 and filled == self.layout.header):
            self.notes["repeats of the header were left out" if filled else "empty rows were left out"] += 1
            return []
        if len(filled) > width:
            raise DataError(
                f"{self.path}, line {line}: the row has {len(filled)} cells, but there are {width} columns "
                f"({self.layout.header[:8]}). Put quotes around a cell that holds {self.layout.delimiter!r}, or set "
                "`delimiter` or `header_line`."
            )
        if len(cells) < width:
            self.notes["short rows were filled up with empty cells"] += 1
        return cells + [""] * (width - len(cells))

    def _open_quote(self, line: int) -> DataError:
        return DataError(
            f"{self.path}, line {line}: a cell opens with a quote but doesn't end with one. Double the quotes inside a "
            "quoted cell, or set `quote_char=''` if quotes are ordinary text in this file."
        )
