"""`read_dataset`: a local file as a `datasets.Dataset`."""

import os
import uuid
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import pyarrow as pa
from datasets import Dataset
from datasets.fingerprint import get_temporary_cache_files_directory

from ..errors import DataError
from .files.formats import read_batches
from .files.options import ReadOptions


def read_dataset(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quote_char: str = '"',
    header_line: int | None = None,
    column_names: Sequence[str] | None = None,
    decimal: str | None = None,
    column_types: Mapping[str, str] | None = None,
    field: str | None = None,
) -> Dataset:
    """Read CSV, TSV, `.xlsx`, JSON, JSON Lines, text, Parquet, `.npy` or a folder of images.

    The keywords are only needed where a file is ambiguous, and the error then names the one to set. Rows that are
    left out are counted in a warning. The data set is mapped from a temporary file, and nothing is downloaded.

    Args:
        path: A file, a folder of images, or a folder that `Dataset.save_to_disk` wrote. It is never a pattern.
        format: `csv`, `tsv`, `xlsx`, `json`, `jsonl`, `txt`, `parquet` or `npy`, where the file's name doesn't say.
        encoding: For text that isn't UTF-8, UTF-16, cp1252 or Latin-1.
        delimiter: The character between a table's cells.
        quote_char: The character around a table's cells, or `""` if quotes are ordinary text.
        header_line: The line, from 1, that holds a table's header.
        column_names: Names for a table without a header. With `header_line`, they replace the header.
        decimal: A table's decimal mark, `"."` or `","`. The other one may then separate thousands.
        column_types: `text`, `int` or `float` by column, for tables and JSON.
        field: The key under which a JSON file holds its rows, or the sheet of a workbook.

    Raises:
        DataError: The file is missing, broken, ambiguous or empty.
    """
    source = Path(path).expanduser()
    if (source / "state.json").is_file() and (source / "dataset_info.json").is_file():
        return Dataset.load_from_disk(str(source))
    options = ReadOptions(
        format, encoding, delimiter, quote_char, header_line, column_names, decimal, column_types or {}, field
    )
    target = os.path.join(get_temporary_cache_files_directory(), f"{uuid.uuid4().hex}.arrow")
    try:
        batches = filter(len, read_batches(source, options))
        if (first := next(batches, None)) is None:
            raise DataError(f"{source} has no rows.")
        with pa.OSFile(target, "wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch)
        return Dataset.from_file(target)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{source} can't be read: {error}") from None
