"""`read_dataset`: a local file as a `datasets.Dataset`."""

import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import pyarrow as pa
from datasets import Dataset
from datasets.fingerprint import get_temporary_cache_files_directory
from python_calamine import CalamineError

from ..errors import DataError, SettingError
from .files.formats import format_of, read_batches
from .files.images import METADATA_NAMES
from .files.limits import STREAMED, require_within
from .files.options import ReadOptions

_FOR_TABLES = ("header_line", "column_names", "footer_rows", "decimal", "column_types")
_APPLIED = {
    **dict.fromkeys(["csv", "tsv"], (*_FOR_TABLES, "encoding", "delimiter", "quote_char")),
    **dict.fromkeys(["json", "jsonl"], ("encoding", "column_types", "field")),
    "xlsx": (*_FOR_TABLES, "field"),
    "txt": ("encoding",),
}
# zipfile raises RuntimeError for a password, and for a compression that it lacks.
_UNREADABLE = (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile, CalamineError, pa.ArrowException)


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
    footer_rows: int | None = None,
) -> Dataset:
    """Read CSV, TSV, `.xlsx`, JSON, JSON Lines, text, Parquet, `.npy` or a folder of images.

    The keywords are only needed where a file is ambiguous, and the error then names the one to set. Rows that are
    left out are counted in a warning. The data set is mapped from a temporary file, and nothing is downloaded.

    Args:
        path: A file, a folder of images, or a folder that `Dataset.save_to_disk` wrote. It is never a pattern.
        format: `csv`, `tsv`, `xlsx`, `json`, `jsonl`, `txt`, `parquet` or `npy`, where the file's name doesn't say.
        encoding: For text that isn't UTF-8, cp1252, Latin-1, or UTF-16 with a byte-order mark.
        delimiter: The character between a table's cells.
        quote_char: The character around a table's cells, or `""` if quotes are ordinary text.
        header_line: The line, from 1, that holds a table's header.
        column_names: Names for a table without a header. With `header_line`, they replace the header.
        decimal: A table's decimal mark, `"."` or `","`. The other one may then separate thousands.
        column_types: `text`, `int` or `float` by column, for tables and JSON.
        field: The key under which a JSON file holds its rows, or the sheet of a workbook.
        footer_rows: How many rows at the end of a table hold totals or notes. 0 says that the last one is data.

    Raises:
        DataError: The file is missing, broken, ambiguous, empty or over a limit.
        SettingError: A keyword is invalid, or has no effect on the file's format.
    """
    given = {"format": format, "encoding": encoding, "delimiter": delimiter, "quote_char": quote_char, "field": field}
    given_for_tables = {"header_line": header_line, "column_names": column_names, "footer_rows": footer_rows}
    options = ReadOptions(**given, **given_for_tables, decimal=decimal, column_types=column_types or {})
    require_effect(path, options, options.model_dump(exclude_defaults=True))
    return read_file(path, options)[0]


def require_effect(path: str | os.PathLike[str], options: ReadOptions, names: Iterable[str]) -> None:
    """Refuse a setting among `names` that the file's reader would ignore."""
    source = Path(path).expanduser()
    source = next((source / name for name in METADATA_NAMES if (source / name).is_file()), source)
    # A file of no known format is refused for that.
    if kind := "folder" if source.is_dir() else format_of(source, options.format):
        for name in sorted({*names} - {"format", *_APPLIED.get(kind, ())}):
            raise SettingError(f"`{name}` has no effect on {source}, which is read as {kind!r}. Leave it out.")


def read_file(path: str | os.PathLike[str], options: ReadOptions) -> tuple[Dataset, dict[str, str]]:
    """The data set, and how its columns were read, for `ReadOptions.readings`."""
    source = Path(path).expanduser()
    if is_saved_dataset(source):
        return Dataset.load_from_disk(str(source)), {}
    target = os.path.join(get_temporary_cache_files_directory(), f"{uuid.uuid4().hex}.arrow")
    try:
        batches = filter(len, read_batches(source, options))
        if (first := next(batches, None)) is None:
            raise DataError(f"{source} has no rows.")
        with pa.OSFile(target, "wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch)
                require_within(STREAMED, source, bytes=file.tell())
        return Dataset.from_file(target), json.loads((first.schema.metadata or {}).get(b"readings", "{}"))
    except MemoryError:
        raise DataError(f"{source} doesn't fit in memory. Split it, or save it as Parquet.") from None
    except _UNREADABLE as error:
        raise DataError(f"{source} can't be read: {error}. Check that it is whole, or save it again.") from None


def is_saved_dataset(folder: Path) -> bool:
    return os.path.isfile(folder / "state.json") and os.path.isfile(folder / "dataset_info.json")
