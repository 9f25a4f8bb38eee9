"""Which columns of a table hold numbers. A column does only if every cell is a number or is missing."""

import logging
import string
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError
from .columns import TEXT_COLUMNS
from .options import ReadOptions
from .threads import in_threads

logger = logging.getLogger(__name__)

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")

_ANY_MARK = "any"
"""Stands for the decimal mark of a column of plain digits."""
_SPACE = r"[\s\p{Z}]*"
_matches = pc.match_substring_regex


@dataclass
class _Column:
    """A column's cells as they were written, and the line of each."""

    name: str
    cells: pa.ChunkedArray
    lines: pa.ChunkedArray
    path: Path
    asked: str | None
    groups_by_spaces: bool

    def pattern(self, mark: str) -> str:
        """Matches a number with this decimal mark, or a missing value. With no mark, the number is plain digits."""
        # Unless a type was asked for, `007` and more digits than an int64 holds are identifiers.
        number = r"\d{1,18}" if self.asked else r"0|[1-9]\d{0,17}"
        if mark:
            separators = ("," if mark == "." else ".") + " " * self.groups_by_spaces + "\xa0\u202f"
            whole = rf"{number}|[1-9]\d{{0,2}}(?:[{separators}]\d{{3}}){{1,5}}"
            number = rf"(?:(?:{whole})(?:[{mark}]\d+)?|[{mark}]\d+)(?:[eE][-+−]?\d{{1,3}})?"
        return rf"{_SPACE}(?:[-+−]?(?:{number})|{'|'.join(MISSING)}){_SPACE}"

    def fits(self, mark: str) -> bool:
        def all_match(cells: pa.Array) -> bool:
            # One match over the joined cells takes half the time of one for each.
            joined = pc.binary_join(pa.ListArray.from_arrays([0, len(cells)], cells), "\0")
            return bool(_matches(joined, rf"^{self.pattern(mark)}(?:\x00{self.pattern(mark)})*$")[0].as_py())

        start = self.cells[:100].combine_chunks()
        return all_match(start) and not self.has("\0") and all(in_threads(all_match, self.cells.chunks))

    def fitting(self, mark: str, rows: int | None = None) -> pa.ChunkedArray:
        return _matches(self.cells[:rows], f"^{self.pattern(mark)}$")

    def has(self, characters: str) -> bool:
        """Whether any cell holds one of these. A chunk's cells lie end to end in its last buffer."""
        contents = (bytes(chunk.buffers()[-1] or b"") for chunk in self.cells.chunks)
        return any(character in content for content in contents for character in characters.encode())

    def first(self, chosen: str | pa.ChunkedArray) -> str:
        """The place and the value of the first cell that a pattern or a mask chooses."""
        row = pc.index(_matches(self.cells, chosen) if isinstance(chosen, str) else chosen, True).as_py()
        return f"{self.path}, line {self.lines[row]}: {self.cells[row].as_py().strip()[:60]!r} in column {self.name!r}"


def find_numbers(
    columns: Mapping[str, pa.ChunkedArray], lines: pa.ChunkedArray, path: Path, delimiter: str, options: ReadOptions
) -> dict[str, tuple[str, pa.DataType]]:
    """The decimal mark and the type of each column that holds numbers."""
    # Semicolons are what spreadsheets write where the comma is the decimal mark.
    expects_marks = bool(options.decimal) or delimiter == ";"
    candidates = []
    for name, cells in columns.items():
        asked = options.column_types.get(name, "text" if name in TEXT_COLUMNS else None)
        column = _Column(name, cells, lines, path, asked, expects_marks)
        if asked != "text" and (marks := _fitting_marks(column, options.decimal or ".,")):
            candidates.append((column, marks))
    shown = {marks for column, marks in candidates if len(marks) == 1 and column.has(marks)}

    found = {}
    for column, marks in candidates:
        if (mark := _chosen_mark(column, marks, shown, delimiter, expects_marks)) is None:
            continue
        has_fractions = marks != _ANY_MARK and column.has(f"{mark}eE")
        if has_fractions and column.asked == "int":
            raise DataError(f"{column.first(f'[{mark}eE]')} is a fraction. Make it 'float' in `column_types`.")
        found[column.name] = mark, pa.float64() if has_fractions or column.asked == "float" else pa.int64()
    return found


def as_numbers(cells: pa.Array, mark: str, kind: pa.DataType) -> pa.Array:
    """The values of cells that `find_numbers` has accepted."""
    if mark == ".":
        # Arrow takes plain numbers as they are, and refuses the rest.
        with suppress(pa.ArrowInvalid):
            return _without(cells, MISSING).cast(kind)
    cells = pc.replace_substring_regex(cells, rf"[^-−\deE{mark}]", "")
    return _without(pc.replace_substring(pc.replace_substring(cells, mark, "."), "−", "-"), [""]).cast(kind)


def _without(cells: pa.Array, missing: Sequence[str]) -> pa.Array:
    is_missing = pc.is_in(cells, pa.array(missing))
    return pc.if_else(is_missing, None, cells) if is_missing.true_count else cells


def _fitting_marks(column: _Column, allowed: str) -> str:
    """The decimal marks with which every cell is a number. There are none for a column of text."""
    if not column.asked and not column.has(string.digits):
        return ""
    if marks := _ANY_MARK if column.fits("") else "".join(filter(column.fits, allowed)):
        return marks
    # A column that starts with text is taken for text without a word. One that starts with numbers draws a warning.
    if column.asked or any(_starts_with_numbers(column, mark) for mark in allowed):
        fitting = max(map(column.fitting, allowed), key=lambda mask: pc.sum(mask).as_py())
        fault = f"{column.first(pc.invert(fitting))} isn't a number"
        if column.asked:
            raise DataError(f"{fault}. Correct or empty the cell, or set `decimal`.")
        logger.warning("%s, so the whole column is read as text. `column_types` sets its type.", fault)
    return ""


def _chosen_mark(column: _Column, marks: str, shown: set[str], delimiter: str, expects_marks: bool) -> str | None:
    """The column's decimal mark, or None if it stays text. `shown` holds the marks that the file's columns prove."""
    if marks == _ANY_MARK or (len(marks) == 2 and not column.has(".,")):
        return "."
    if len(marks) == 1 and expects_marks:
        return marks
    has_commas = column.has(",")
    if not has_commas and "." in marks and not expects_marks and (marks == "." or delimiter == "," or shown == {"."}):
        return "."
    # What is left is unusual for the file's delimiter, or could be read either way, so the user hears of it.
    where = column.first("," if has_commas else "[.]")
    if len(marks) == 1 and has_commas:
        mark = marks
    elif len(shown) == 1 and shown <= set(marks):
        (mark,) = shown
    elif "." in marks and not has_commas and not expects_marks:
        mark = "."
    else:
        doubt = f"{where} may have a decimal mark or a thousands separator. Set `decimal` to ',' or '.'."
        if expects_marks or column.asked:
            raise DataError(doubt)
        logger.warning("%s Until then, the column is read as text.", doubt)
        return None
    logger.warning(
        "%s is read with the decimal mark %r. If that is wrong, set `decimal` or `column_types`.", where, mark
    )
    return mark


def _starts_with_numbers(column: _Column, mark: str, rows: int = 1000) -> bool:
    cells = column.cells[:rows]
    fitting = cells.filter(column.fitting(mark, rows))
    return len(fitting.filter(_matches(fitting, r"\d"))) > len(cells) - len(fitting)
