"""From a table's text to its cells, through Arrow's CSV parser."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ...errors import DataError


def split_cells(data: bytes, delimiter: str, quote: str, width: int) -> list[tuple[pa.Array, pa.Table]]:
    """The rows as tables of strings, one for each number of cells, with the rows' places from 0. Most have `width`."""
    uneven: dict[int, dict[int, str]] = defaultdict(dict)

    def set_aside(row: csv.InvalidRow) -> str:
        uneven[row.actual_columns][row.number - 1] = row.text
        return "skip"

    def parse(data: bytes, width: int) -> pa.Table:
        names = [str(position) for position in range(width)]
        rules = {"newlines_in_values": True, "ignore_empty_lines": False, "invalid_row_handler": set_aside}
        return csv.read_csv(
            pa.py_buffer(data),
            # Arrow numbers the rows only on one thread, and a row must fit in a block.
            csv.ReadOptions(column_names=names, use_threads=False, block_size=2**26),
            csv.ParseOptions(delimiter=delimiter, quote_char=quote or False, **rules),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )

    even = parse(data, width)
    aside = [place for rows in uneven.values() for place in rows]
    return [(pa.array(np.delete(np.arange(len(even) + len(aside)), aside)), even)] + [
        (pa.array(list(rows)), parse("\n".join([*rows.values(), ""]).encode(), count)) for count, rows in uneven.items()
    ]


def check_quotes(data: bytes, delimiter: str, quote: str, path: Path, first_line: int) -> None:
    """Refuse a cell that opens with a quote and doesn't end with one. Arrow would drop the quotes or swallow rows."""
    end, mark = rf"\x{ord(delimiter):02x}\n", rf"\x{ord(quote):02x}"
    cells = rf"(?:(?:{mark}(?:[^{mark}]|{mark}{mark})*{mark}|[^{mark}{end}][^{end}]*|)[{end}])*"
    if not pc.match_substring_regex(pa.scalar(data, pa.large_binary()), f"^{cells}$").as_py():
        line = first_line + re.findall(f"^{cells}+".encode(), data)[0].count(b"\n")
        raise DataError(
            f"{path}, line {line}: a cell opens with a quote but doesn't end with one. Double the quotes inside a "
            "quoted cell, or set `quote_char=''` if quotes are ordinary text in this file."
        )


def without_typed_spaces(text: str, delimiter: str, quote: str) -> str:
    """`1, "a, b"` becomes `1,"a, b"`. Arrow sees a quote only at the very start of a cell."""
    quoted = f"(?:{re.escape(quote)}[^{re.escape(quote)}]*{re.escape(quote)})*" if quote else ""
    return re.sub(f"(?m)(^|{re.escape(delimiter)}) *({quoted})", r"\1\2", text)
