"""Which columns of a table hold numbers. A column does only if every cell is one, and no two values become one."""

import json
import logging
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError
from .columns import MISSING, asked_types
from .options import ReadOptions

logger = logging.getLogger(__name__)

_MISSING = "|".join(rf"\Q{word}\E" for word in MISSING)


def with_numbers(table: pa.Table, path: Path, delimiter: str, options: ReadOptions) -> pa.Table:
    """`table`, which holds only strings, with its columns of numbers converted. Its metadata has their marks."""
    types, is_spaced = asked_types(table.column_names, path, options), bool(options.decimal) or delimiter == ";"
    columns = [_Column(table[name], name, path, kind, is_spaced) for name, kind in types.items() if kind != "text"]
    columns = [each for each in columns if each.asked or each.name in options.readings or each.has(r"\d")]
    fitting = {column: column.marks(options.decimal or ".,") for column in columns}
    shown = "".join({marks for column, marks in fitting.items() if len(marks) == 1 and column.has(f"[{marks}]")})
    arrays, readings = {name: table[name] for name in types}, {}
    for column, marks in ((column, marks) for column, marks in fitting.items() if marks):
        mark = options.decimal or column.mark(marks, shown, delimiter, options.readings.get(column.name, ""))
        arrays[column.name], readings[column.name] = column.numbers(mark or "."), mark and mark + delimiter
    return pa.table(arrays, metadata={"readings": json.dumps(readings)})


class _Column:
    def __init__(self, cells: pa.ChunkedArray, name: str, path: Path, asked: str | None, is_spaced: bool) -> None:
        self.cells, self.name, self.path, self.asked, self.is_spaced = cells, name, path, asked, is_spaced
        # One text is searched several times faster than the cells are one by one.
        self.joined = pc.binary_join(pa.ListArray.from_arrays([0, len(cells)], cells.combine_chunks()), "\0")

    def has(self, pattern: str) -> bool:
        return bool(pc.match_substring_regex(self.joined, pattern).true_count)

    def marks(self, allowed: str) -> str:
        """The decimal marks with which every cell is a number. There are none for a column of text."""
        patterns = {mark: self._pattern(mark) for mark in allowed}
        marks = "".join(mark for mark, cell in patterns.items() if self.has(rf"^{cell}(?:\x00{cell})*$"))
        if not marks:
            matches = [_match(self.cells, f"^{cell}$") for cell in patterns.values()]
            fits = max(matches, key=lambda each: each.true_count)
            fault = f"{self._first(pc.invert(fits))} isn't a number"
            if self.asked:
                raise DataError(f"{fault}. Correct or empty the cell, or set `decimal`.")
            if 2 * _match(self.cells.filter(fits), r"\d").true_count > len(fits):
                logger.warning("%s, so the whole column is read as text. `column_types` sets its type.", fault)
        elif not self.asked and self.has(r"[.,]\d+0(?:\x00|$)"):
            written = pc.unique(self.cells.filter(_match(self.cells, r"^\d+[.,]\d+$")))
            if len(pc.unique(pc.utf8_rtrim(written, "0"))) < len(written):
                logger.warning("%s: column %r has values like 1.1 and 1.10, so it is text.", self.path, self.name)
                return ""
        return marks

    def mark(self, marks: str, shown: str, delimiter: str, earlier: str) -> str:
        """One of `marks`, or none if no cell has any. `shown` holds those that the file's columns prove."""
        # Where commas separate cells, spreadsheets write decimal points, and `2,5` may be a list.
        if not self.has("[.,]") or marks == "." or (marks == "," and delimiter != ","):
            return marks * self.has("[.,]")
        by_delimiter = "." * (delimiter == "," and self.has(r"[.\p{Sc}]"))
        for clue in by_delimiter, shown * (len(marks) == 2), earlier[:1] * (earlier[1:] == delimiter):
            if len(clue) == 1 and clue in marks:
                return clue
        fix = "Set `decimal` to ',' or '.', or make the column 'text' in `column_types`."
        raise DataError(f"{self._first(_match(self.cells, '[.,]'))} has more than one reading. {fix}")

    def numbers(self, mark: str) -> pa.ChunkedArray:
        if (has_fractions := self.has(fraction := rf"[{mark}%]|\d[eE]")) and self.asked == "int":
            raise DataError(f"{self._first(_match(self.cells, fraction))} is no 'int'. Correct `column_types`.")
        kind = pa.float64() if has_fractions or self.asked == "float" else pa.int64()
        cells = pc.if_else(pc.is_in(pc.utf8_trim_whitespace(self.cells), pa.array(MISSING)), None, self.cells)
        if mark == ".":
            with suppress(pa.ArrowInvalid):  # Arrow takes plain numbers as they are, and refuses the rest.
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

    def _first(self, chosen: pa.Array) -> str:
        return f"{self.path}: {self.cells.filter(chosen)[0].as_py().strip()[:60]!r} in column {self.name!r}"


def _match(cells: pa.ChunkedArray, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, pattern).combine_chunks()
