"""Excel workbooks. A sheet is read like the CSV file that it would be saved as, but its text stays text."""

import re
import zipfile
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
from openpyxl.utils import column_index_from_string, get_column_letter
from python_calamine import CalamineWorkbook

from ...errors import DataError
from .limits import SHEETS, require_within
from .numbers import with_numbers
from .options import ReadOptions
from .tables import table_of

_FILLED_CELL = re.compile(rb"""<(?:\w+:)?c\s[^<>]*?\br=["']([A-Z]{1,3})(\d{1,9})["'][^<>]*(?<!/)>""")


def read_workbook(path: Path, options: ReadOptions) -> pa.Table:
    _check_size(path)
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
        get_sheet = partial(book.get_sheet_by_name, load_merged_cells=False)
        filled = [x for x in book.sheet_names if [x] == book.sheet_names or get_sheet(x).height]
        if len(chosen := [name for name in filled if options.field in (None, name)]) != 1:
            raise DataError(f"{path} has rows on the sheets {filled}. Choose one with `field`.")
        sheet, mark = get_sheet(chosen[0]).to_python(skip_empty_area=False), options.decimal or "."
    # Excel stores every number as a float, and a class or an id would otherwise read `1.0`.
    rows = ([str(x).removesuffix(".0").replace(".", mark) if type(x) is float else str(x) for x in r] for r in sheet)
    table, places = table_of(islice(enumerate(rows, 1), (options.header_line or 1) - 1, None), path, options)
    texts = {x: "text" for x, n in places.items() if not options.decimal and all(_is_text(row, n) for row in sheet)}
    return with_numbers(table, path, ",", options.model_copy(update={"readings": {**options.readings, **texts}}))


def _is_text(row: Sequence[object], place: int) -> bool:
    """An amount that was typed with its sign is a number, though Excel may hold it as text."""
    return place >= len(row) or (isinstance(cell := row[place], str) and not re.search(r"\d ?[$€£%]|[$€£]\d", cell))


def _check_size(path: Path) -> None:
    """The parser allocates the whole rectangle around a sheet's cells, and aborts the process if it can't."""
    with zipfile.ZipFile(path) as archive:
        require_within(SHEETS, path, bytes=sum(part.file_size for part in archive.infolist()))
        for part in archive.infolist():
            rows = columns = filled = 0
            for cell in _FILLED_CELL.finditer(archive.read(part)):
                rows, columns = max(rows, int(cell[2])), max(columns, column_index_from_string(cell[1].decode()))
                filled += 1
            where = f"{path}, with cells as far as {get_column_letter(columns or 1)}{rows},"
            require_within(SHEETS, where, filled, cells=rows * columns)
