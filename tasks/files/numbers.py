"""Which columns of a table hold numbers. A column does only if every cell is one, and no two values become one."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError
from .columns import MISSING, asked_types
from .options import ReadOptions

logger = logging.getLogger(__name__)

_MISSING = "|".join(rf"\Q{word}\E" for word in MISSING)


def with_numbers(table: pa.Table, path: Path, delimiter: str, options: ReadOptions) -> pa.Table:
    """`table`, which holds only strings, with its columns of numbers converted. Its metadata has their marks."""
    types = {name: kind for name, kind in asked_types(table.column_names, path, options).items() if kind != "text"}
    columns = [_Column(table[x].combine_chunks(), x, path, kind, delimiter, options) for x, kind in types.items()]
    fitting = {column: marks for column in columns if (marks := column.marks(options.decimal or ".,"))}
    shown = "".join({marks for column, marks in fitting.items() if len(marks) == 1 and column.has(f"[{marks}]")})
    chosen = {column: options.decimal or column.mark(marks, shown) for column, marks in fitting.items()}
    numbers = {column.name: column.numbers(mark or ".") for column, mark in chosen.items()}
    readings = json.dumps({column.name: mark + delimiter if mark else "" for column, mark in chosen.items()})
    return pa.table({x: numbers.get(x, table[x]) for x in table.column_names}, metadata={"readings": readings})


class _Column:
    def __init__(self, cells: Any, name: str, path: Path, asked: Any, delimiter: str, options: ReadOptions) -> None:
        self.cells, self.name, self.path, self.asked, self.delimiter = cells, name, path, asked, delimiter
        self.earlier, self.is_spaced = options.readings.get(name), bool(options.decimal) or delimiter == ";"
        # One text is searched several times faster than the cells are one by one.
        self.joined = pc.binary_join(pa.ListArray.from_arrays([0, len(cells)], cells), "\0")

    def has(self, pattern: str) -> bool:
        return bool(pc.match_substring_regex(self.joined, pattern).true_count)

    def marks(self, allowed: str) -> str:
        """The decimal marks with which every cell is a number. There are none for a column of text."""
        if not self.asked and self.earlier is None and not self.has(r"\d"):
            return ""
        patterns = {mark: self._pattern(mark) for mark in allowed}
        marks = "".join(mark for mark, cell in patterns.items() if self.has(rf"^{cell}(?:\x00{cell})*$"))
        if not marks:
            matches = [pc.match_substring_regex(self.cells, f"^{cell}$") for cell in patterns.values()]
            fits = max(matches, key=lambda each: each.true_count)
            fault = f"{self._first(pc.invert(fits))} isn't a number"
            if self.asked:
                raise DataError(f"{fault}. Correct or empty the cell, or set `decimal`.")
            if 2 * pc.match_substring_regex(self.cells.filter(fits), r"\d").true_count > len(fits):
                logger.warning("%s, so the whole column is read as text. `column_types` sets its type.", fault)
        elif not self.asked and self.earlier is None and self.has(r"[.,]\d+0(?:\x00|$)"):
            written = pc.unique(self.cells.filter(pc.match_substring_regex(self.cells, r"^\d+[.,]\d+$")))
            if len(pc.unique(pc.utf8_rtrim(written, "0"))) < len(written):
                logger.warning("%s may be a code, so it is text. See `column_types`.", self._first(r"[.,]\d+0$"))
                return ""
        return marks

    def mark(self, marks: str, shown: str) -> str | None:
        """One of `marks`, or None if no cell has any. `shown` holds those that the file's columns prove."""
        if not self.has("[.,]"):
            return None
        # Where commas separate cells, spreadsheets write decimal points, and `2,5` may be a list.
        clues = ["."] if self.delimiter == "," and self.has(r"[.\p{Sc}]") else []
        clues += [] if (marks, self.delimiter) == (",", ",") else [marks, shown]
        clues += [self.earlier[0]] if self.earlier and self.earlier[1:] == self.delimiter else []
        if mark := next((clue for clue in clues if len(clue) == 1 and clue in marks), None):
            return mark
        fix = "Set `decimal` to ',' or '.', or make the column 'text' in `column_types`."
        raise DataError(f"{self._first('[.,]')} has more than one reading. {fix}")

    def numbers(self, mark: str) -> pa.Array:
        if (has_fractions := self.has(fraction := rf"[{mark}%]|\d[eE]")) and self.asked == "int":
            raise DataError(f"{self._first(fraction)} is no 'int'. Correct `column_types`.")
        kind = pa.float64() if has_fractions or self.asked == "float" else pa.int64()
        cells = pc.if_else(pc.is_in(pc.utf8_trim_whitespace(self.cells), pa.array(MISSING)), None, self.cells)
        with suppress(pa.ArrowInvalid):  # Arrow takes plain numbers as they are, and refuses the rest.
            if mark == ".":
                return cells.cast(kind)
        cells = pc.replace_substring_regex(pc.replace_substring_regex(cells, "[−(]", "-"), rf"[^-\deE%{mark}]", "")
        return pc.replace_substring(pc.replace_substring(cells, mark, "."), "%", "e-2").cast(kind)

    def _pattern(self, mark: str) -> str:
        """Matches a number with this decimal mark, in the column's first currency, or a missing value."""
        # Unless a type was asked for, `007` and long numbers are codes. So are `12E3` and `(1)` among whole numbers.
        digits = r"\d{1,18}" if self.asked else r"0|[1-9]\d{0,17}"
        optional = "?" if self.asked or self.has(rf"[{mark}]|\d[eE][-+−]") else ""
        sign = pc.extract_regex(self.joined, r"(?P<s>\p{Sc})").field(0)[0].as_py() if self.has(r"\p{Sc}") else "$"
        separators, gap = ("," if mark == "." else ".") + " " * self.is_spaced + "\xa0\u202f", r"[\s\pZ]*"
        plain = rf"(?:(?:{digits}|[1-9]\d{{0,2}}(?:[{separators}]\d{{3}}){{1,5}})(?:[{mark}]\d+)?|[{mark}]\d+)"
        money = rf"[-+−]?[{sign}]{gap}{plain}|[{sign}][-−]{plain}|\([{sign}]{optional}{plain}\)"
        return rf"{gap}(?:[-+−]?{plain}(?:[eE][-+−]{optional}\d{{1,3}}|{gap}[{sign}%])?|{money}|{_MISSING}){gap}"

    def _first(self, chosen: pa.Array | str) -> str:
        """Names the first cell that a mask or a pattern chooses."""
        chosen = pc.match_substring_regex(self.cells, chosen) if isinstance(chosen, str) else chosen
        return f"{self.path}: {self.cells.filter(chosen)[0].as_py().strip()[:60]!r} in column {self.name!r}"
