"""Which columns of a table hold numbers. A column does only if every cell is one, so no text is ever altered."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from ...errors import DataError
from .columns import TEXT_COLUMNS
from .options import ReadOptions

logger = logging.getLogger(__name__)


def _pattern(mark: str, grouped: bool, whole: str = r"0|[1-9]\d{0,17}") -> re.Pattern[str]:
    # By default `007`, and more digits than an int64 holds, are identifiers.
    if grouped:
        whole += rf"|[1-9]\d{{0,2}}(?:[{',' if mark == '.' else '.'} \xa0\u202f]\d{{3}}){{1,5}}"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{mark}]\d+)?|[{mark}]\d+)(?:[eE][-+]?\d{{1,3}})?", re.ASCII)


class CellColumn:
    """Sees all of a column's cells with `observe`, then converts them."""

    def __init__(self, name: str, path: Path, delimiter: str, options: ReadOptions) -> None:
        self.name, self.path = name, path
        self.asked = options.column_types.get(name, "text" if name in TEXT_COLUMNS else None)
        # Semicolons are what spreadsheets write where the comma is the decimal mark.
        marks = options.decimal or (".," if delimiter == ";" else ".")
        grouped = bool(options.decimal) or delimiter == ";"
        if self.asked is None:
            self.patterns = {mark: _pattern(mark, grouped) for mark in marks}
        else:
            self.patterns = {mark: _pattern(mark, grouped, r"\d{1,18}") for mark in marks if self.asked != "text"}
        self.marks = list(self.patterns)
        """The decimal marks with which every cell so far is a number."""
        self.fractional: set[str] = set()
        self.numbers = self.others = 0
        self.first_other: tuple[int, str] | None = None
        self.first_marked: tuple[int, str] | None = None

    def observe(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        if self.asked == "text" or self.others > 100 + self.numbers:
            return
        for line, written in zip(lines, cells, strict=True):
            if not (cell := written.strip()):
                continue
            marks = [mark for mark in self.marks if self.patterns[mark].fullmatch(cell)]
            if marks:
                self.marks = marks
                self.numbers += 1
                if not cell.isdigit():
                    self._observe_marks(line, cell)
            else:
                self.others += 1
                self.first_other = self.first_other or (line, cell[:60])

    def _observe_marks(self, line: int, cell: str) -> None:
        self.fractional.update(mark for mark in self.marks if mark in cell or "e" in cell.lower())
        if self.first_marked is None and ("." in cell or "," in cell):
            self.first_marked = line, cell

    def settle(self) -> pa.DataType:
        """The column's type, once every cell was observed."""
        if self.first_other:
            line, cell = self.first_other
            where = f"{self.path}, line {line}: {cell!r} in column {self.name!r} isn't a number"
            if self.asked:
                raise DataError(f"{where}. Mend or empty the cell, or set `decimal`.")
            if self.numbers > self.others:
                logger.warning("%s, so the whole column is read as text. `column_types` sets its type.", where)
        if self.first_other or self.asked == "text" or not (self.numbers or self.asked):
            return pa.string()
        if self.first_marked and len(self.marks) > 1:
            line, cell = self.first_marked
            raise DataError(
                f"{self.path}, line {line}: {cell!r} in column {self.name!r} may have a decimal mark or a thousands "
                "separator. Set `decimal` to ',' or '.'."
            )
        fractional = self.marks[0] in self.fractional
        if fractional and self.asked == "int":
            raise DataError(f"{self.path}: column {self.name!r} has fractions. Make it 'float' in `column_types`.")
        return pa.float64() if fractional or self.asked == "float" else pa.int64()

    def convert(self, cells: Sequence[str], kind: pa.DataType) -> pa.Array:
        if kind == pa.string():
            return pa.array(cells, kind)
        plain = str.maketrans({**dict.fromkeys("., \xa0\u202f"), self.marks[0]: "."})
        number = int if kind == pa.int64() else float
        return pa.array([number(cell.translate(plain)) if cell.strip() else None for cell in cells], kind)
