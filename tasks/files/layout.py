"""Where a table's header is, and what separates its cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...errors import DataError
from .columns import KNOWN_COLUMNS, column_name
from .options import ReadOptions

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200
_SAMPLE_BLOCKS = 8
_TITLE_ROWS = 20
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d(e[-+]?\d+)?\s*", re.IGNORECASE)


@dataclass
class Layout:
    delimiter: str
    header: list[str]
    header_line: int
    """The line on which the header starts, or 0 where there is none."""
    fit: float = 1.0
    """The share of the sample's rows that are as wide as the header."""
    spaced: bool = False
    """Whether a space is typed after each delimiter, as in `ID, Text`."""


@dataclass
class _Row:
    line: int
    cells: list[str]
    after_blank: bool

    @property
    def filled(self) -> list[str]:
        return without_empty_end(self.cells)


def dialect(delimiter: str, quote: str) -> dict[str, Any]:
    """The keywords of `csv.reader`."""
    return {
        "delimiter": delimiter,
        "quotechar": quote or None,
        "quoting": csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
    }


def without_empty_end(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def find_layout(blocks: Iterable[str], path: Path, options: ReadOptions) -> Layout:
    """Try each delimiter on the top of the file, and keep the one that makes it a table."""
    lines = chain.from_iterable(map(io.StringIO, islice(blocks, _SAMPLE_BLOCKS)))
    sample = list(islice(lines, (options.header_line or 1) + 10 * _SAMPLE_ROWS))
    usual = "\t" if options.format == "tsv" else ","
    delimiters = options.delimiter or usual + _DELIMITERS.replace(usual, "")
    layouts = [layout for delimiter in delimiters if (layout := _layout_with(delimiter, sample, options))]
    if not layouts:
        raise DataError(f"{path} has no rows" + (f" on line {options.header_line}." if options.header_line else "."))

    best, *others = sorted(layouts, key=_merit, reverse=True)
    if others and _merit(others[0]) == _merit(best) and len(best.header) > 1 and best.delimiter != "\t":
        raise DataError(
            f"{path} is a table both with {best.delimiter!r} and with {others[0].delimiter!r} between its cells. "
            "Set `delimiter`."
        )
    if not options.header_line and not options.column_names and _is_data(best.header):
        raise DataError(
            f"{path}, line {best.header_line}: {best.header[:5]} looks like data, not a header. "
            f"Name the columns with `column_names`, or set `header_line={best.header_line}` if it is the header."
        )
    return best


def _merit(layout: Layout) -> tuple[int, bool, float]:
    is_table = len(layout.header) > 1 and layout.fit >= 0.5
    return _known(layout.header), is_table, layout.fit if is_table else 0.0


def _known(cells: list[str]) -> int:
    return sum(column_name(cell) in KNOWN_COLUMNS for cell in cells)


def _is_data(header: list[str]) -> bool:
    cells = [cell.strip() for cell in header if cell.strip()]
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    # pandas numbers the columns that have no name.
    counted = len(cells) > 1 and cells == [str(position) for position in range(len(cells))]
    return 2 * numbers >= len(cells) and not counted and not _known(header)


def _layout_with(delimiter: str, sample: list[str], options: ReadOptions) -> Layout | None:
    rows = _rows(delimiter, sample, options)
    if not rows or (options.header_line and rows[0].line != options.header_line):
        return None
    if options.column_names and not options.header_line:
        names, line = [str(name) for name in options.column_names], 0
    else:
        header = rows[0] if options.header_line else _header(rows)
        names, line = header.filled, header.line
    fitting = sum(row.line >= line and len(row.filled) <= len(names) <= len(row.cells) for row in rows)
    typed = sample[(line or rows[0].line) - 1]
    spaced = typed.count(delimiter + " ") >= len(names) - 1 > 0
    return Layout(delimiter, names, line, fitting / len(rows), spaced)


def _rows(delimiter: str, sample: list[str], options: ReadOptions) -> list[_Row]:
    skipped = (options.header_line or 1) - 1
    reader = csv.reader(sample[skipped:], **dialect(delimiter, options.quote_char), skipinitialspace=True)
    rows: list[_Row] = []
    line, after_blank = skipped + 1, False
    for cells in reader:
        if without_empty_end(cells):
            rows.append(_Row(line, cells, after_blank))
        line, after_blank = skipped + reader.line_num + 1, not without_empty_end(cells)
        if len(rows) == _SAMPLE_ROWS:
            break
    return rows


def _header(rows: list[_Row]) -> _Row:
    """The first row that is as wide as the table, unless the names of known columns point to another."""
    widths = Counter(len(row.filled) for row in rows)
    width = max(widths, key=lambda candidate: (widths[candidate], candidate))
    first = next(row for row in rows if len(row.filled) >= width)
    if _known(first.filled) and not first.cells[0].startswith("#"):
        return first
    for row in rows[:_TITLE_ROWS]:
        known = _known(row.filled)
        # Further down, the word `text` alone could be a cell of data.
        if known and (row.line < first.line or row.after_blank or known > 1):
            return row
    return first
