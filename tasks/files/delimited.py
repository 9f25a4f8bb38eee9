"""CSV and TSV, parsed by Python's `csv`."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...errors import DataError
from .limits import IN_MEMORY, require_within
from .numbers import with_numbers
from .options import ReadOptions
from .tables import TOP_ROWS, Row, table_of


def read_delimited(text: str, path: Path, options: ReadOptions) -> pa.Table:
    csv.field_size_limit(max(csv.field_size_limit(), 2**26))  # The default would refuse a long document.
    first, quote = options.header_line or 1, options.quote_char or None
    text = text.split("\n", first - 1)[-1] if text.count("\n") >= first - 1 else ""
    top = [line for line in text[: 2**22].split("\n", TOP_ROWS)[:TOP_ROWS] if line]
    delimiter, header = _delimiter(top, path, options)
    require_within(IN_MEMORY, path, cells=text.count(delimiter) + text.count("\n"))
    quote = None if (delimiter, quote) == ("\t", '"') and _quotes_are_text(text, header, path) else quote
    is_spaced = header.count(delimiter + " ") == header.count(delimiter) > 0
    rows = _rows(text, first, path, delimiter=delimiter, quotechar=quote, skipinitialspace=is_spaced)
    return with_numbers(table_of(rows, path, options)[0], path, delimiter, options)


def _rows(text: str, first: int, path: Path, **dialect: Any) -> Iterator[Row]:
    reader, line = csv.reader(io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8"), strict=True, **dialect), first
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        advice = "Double the quotes inside a quoted cell, or set `quote_char=''` if quotes are ordinary text here."
        raise DataError(f"{path}, line {line}: a cell opens with a quote but doesn't end ({error}). {advice}") from None


def _delimiter(top: list[str], path: Path, options: ReadOptions) -> tuple[str, str]:
    """The delimiter that cuts most lines into the same number of cells, and the first of those lines."""
    usual, merits, lines = options.delimiter or ("\t" if options.format == "tsv" else ","), {}, {}
    for each in options.delimiter or ",;|\t":
        widths = [len(row) for row in csv.reader(top, delimiter=each, quotechar=options.quote_char or None)]
        count, width = max(((n, width) for width, n in Counter(widths).items() if width > 1), default=(0, 0))
        # Only a title is above the lines that fit, and a text may hold any delimiter now and then.
        is_table = count and 2 * count >= len(widths) - widths.index(width)
        if is_table and (widths[0] > 1 or (count > 1 and usual in (",", each))):
            merits[each], lines[each] = (Counter(pairwise(widths))[width, width], count), top[widths.index(width)]
    *rivals, best = [each for each in merits if merits[each] == max(merits.values())] or [usual]
    if rivals and best != "\t":
        raise DataError(f"{path} is a table with {rivals[0]!r} and with {best!r}. Set `delimiter`.")
    return best, lines.get(best, "".join(top[:1]))


def _quotes_are_text(text: str, header: str, path: Path) -> bool:
    """Whether tab-separated text has a quote where no program that quotes its cells would have put one."""
    lines = [line for line in text.split("\n") if '"' in line]
    cells = [cell for line in lines for cell in line.split("\t") if cell.startswith('"')]
    if "\t" not in header and (odd := [cell for cell in cells if cell.count('"') % 2]):
        raise DataError(f"{path}: {odd[0]!r:.60} may open a cell of two lines. Save it as CSV, or set `quote_char=''`.")
    quotes_all = header.startswith('"') or len(lines) + 1 >= text.count("\n") > 2
    is_written = re.compile(r'"(?:[^"]|"")*"' if quotes_all else r'""|"(?=.*[",;].)(?:[^"]|"")*"').fullmatch
    # A quoted cell that holds a tab or a line break leaves a line with another number of tabs.
    return not all(map(is_written, cells)) and all(line.count("\t") == header.count("\t") for line in lines)
