"""Excel workbooks. A sheet is read like the CSV file that it would be saved as."""

import csv
import dataclasses
import io
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from ...errors import DataError
from .options import ReadOptions
from .tables import read_table


def read_workbook(path: Path, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except CalamineError as error:
        raise DataError(f"{path} isn't a whole Excel workbook ({error}). Save it again.") from None
    filled = [name for name, sheet in sheets.items() if sheet.height]
    chosen = [name for name in filled if options.field in (None, name)]
    if len(chosen) != 1:
        raise DataError(f"{path} has rows on the sheets {filled}. Choose one with `field`.")
    rows, text = sheets[chosen[0]].to_python(skip_empty_area=False), io.StringIO()
    mark = options.decimal or "."
    # Excel stores every number as a float, and a class or an id would otherwise read `1.0`.
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(
        [str(cell).removesuffix(".0").replace(".", mark) if isinstance(cell, float) else cell for cell in row]
        for row in rows
    )
    settings = dataclasses.replace(options, delimiter=",", quote_char='"')
    yield from read_table(text.getvalue(), path, settings).to_batches()
