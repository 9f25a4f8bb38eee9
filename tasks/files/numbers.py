"""Which columns of a table hold numbers. A column does only if every cell is a number or is missing."""

import logging
import string
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError
from .columns import MISSING, asked_types
from .options import ReadOptions

logger = logging.getLogger(__name__)


def with_numbers(table: pa.Table, path: Path, delimiter: str, options: ReadOptions) -> pa.Table:
    """`table`, which holds only strings, with its columns of numbers converted."""
    # Semicolons are what spreadsheets write where the comma is the decimal mark.
    european = bool(options.decimal) or delimiter == ";"
    types = asked_types(table.column_names, path, options)
    columns = [_Column(table[name], name, path, kind, european) for name, kind in types.items() if kind != "text"]
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        fitting = dict(zip(columns, pool.map(lambda each: each.marks(options.decimal or ".,"), columns), strict=True))
        shown = {marks for column, marks in fitting.items() if len(marks) == 1 and column.has(marks)}
        chosen = {column: column.chosen_mark(marks, shown, delimiter) for column, marks in fitting.items() if marks}
        numbers = {column.name: pool.submit(column.numbers, mark) for column, mark in chosen.items() if mark}
    return pa.table({name: numbers[name].result() if name in numbers else table[name] for name in types})


class _Column:
    def __init__(self, cells: pa.ChunkedArray, name: str, path: Path, asked: str | None, european: bool) -> None:
        self.cells, self.name, self.path, self.asked, self.european = cells, name, path, asked, european
        self.joined = b""

    def marks(self, allowed: str) -> str:
        """The decimal marks with which every cell is a number. There are none for a column of text."""
        if not (likely := [mark for mark in allowed if self.asked or self._starts_with_numbers(mark)]):
            return ""
        # One text is searched several times faster than the cells are one by one.
        joined = pc.binary_join(pa.ListArray.from_arrays([0, len(self.cells)], self.cells.combine_chunks()), "\0")
        self.joined = joined[0].as_buffer().to_pybytes()
        patterns = {mark: self._pattern(mark) for mark in (likely if self.has(".,") else likely[:1])}
        marks = "".join(mark for mark, cell in patterns.items() if _match(joined, rf"{cell}(\x00{cell})*").true_count)
        if not marks:
            fitting = max((_match(self.cells, cell) for cell in patterns.values()), key=lambda m: pc.sum(m).as_py())
            fault = f"{self._first(pc.invert(fitting))} isn't a number"
            if self.asked:
                raise DataError(f"{fault}. Correct or empty the cell, or set `decimal`.")
            logger.warning("%s, so the whole column is read as text. `column_types` sets its type.", fault)
        return marks if self.asked or self.has(string.digits) else ""

    def chosen_mark(self, marks: str, shown: set[str], delimiter: str) -> str | None:
        """One of `marks`, or None if the column stays text. `shown` holds the marks that the file's columns prove."""
        points_only = "." in marks and not self.has(",") and not self.european
        is_usual = points_only and (marks == "." or delimiter == "," or shown == {"."})
        if is_usual or not self.has(".,") or (len(marks) == 1 and self.european):
            return marks[0]
        # What is left is unusual for the file's delimiter, or could be read either way, so the user hears of it.
        cell = self._first(pc.match_substring_regex(self.cells, "[.,]"))
        clues = [marks * self.has(","), "".join(shown), "." * points_only]
        if mark := next((clue for clue in clues if len(clue) == 1 and clue in marks), None):
            logger.warning("%s is read with the decimal mark %r. If that is wrong, set `decimal`.", cell, mark)
            return mark
        doubt = f"{cell} may have a decimal mark or a thousands separator. Set `decimal` to ',' or '.'."
        if self.european or self.asked:
            raise DataError(doubt)
        logger.warning("%s Until then, the column is read as text.", doubt)
        return None

    def numbers(self, mark: str) -> pa.ChunkedArray:
        if (has_fractions := self.has(f"{mark}eE")) and self.asked == "int":
            cell = self._first(pc.match_substring_regex(self.cells, f"[{mark}eE]"))
            raise DataError(f"{cell} is a fraction. Make it 'float' in `column_types`.")
        kind = pa.float64() if has_fractions or self.asked == "float" else pa.int64()
        if mark == "." or not self.has("."):
            with suppress(pa.ArrowInvalid):  # Arrow takes plain numbers as they are, and refuses the rest.
                return _without_missing(self.cells).cast(kind)
        cells = pc.replace_substring_regex(self.cells, rf"[^-−\deE{mark}]", "")
        return _without_missing(pc.replace_substring(pc.replace_substring(cells, mark, "."), "−", "-")).cast(kind)

    def has(self, characters: str) -> bool:
        return any(character in self.joined for character in characters.encode())

    def _pattern(self, mark: str) -> str:
        """Matches a number with this decimal mark, or a missing value."""
        # Unless a type was asked for, `007` and more digits than an int64 holds are identifiers.
        digits = r"\d{1,18}" if self.asked else r"0|[1-9]\d{0,17}"
        separators = ("," if mark == "." else ".") + " " * self.european + "\xa0\u202f"
        whole = rf"{digits}|[1-9]\d{{0,2}}(?:[{separators}]\d{{3}}){{1,5}}"
        number = rf"[-+−]?(?:(?:{whole})(?:[{mark}]\d+)?|[{mark}]\d+)(?:[eE][-+−]?\d{{1,3}})?"
        return rf"[\s\pZ]*(?:{number}|{'|'.join(MISSING)})[\s\pZ]*"

    def _starts_with_numbers(self, mark: str) -> bool:
        top = self.cells[:1000]
        fitting = top.filter(_match(top, self._pattern(mark)))
        others = len(top) - len(fitting)
        return not others or len(fitting.filter(pc.match_substring_regex(fitting, r"\d"))) > others

    def _first(self, chosen: pa.ChunkedArray) -> str:
        return f"{self.path}: {self.cells.filter(chosen)[0].as_py().strip()[:60]!r} in column {self.name!r}"


def _match(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def _without_missing(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    missing = pc.is_in(cells, pa.array(MISSING))
    return pc.if_else(missing, None, cells) if pc.any(missing).as_py() else cells
