"""From a path to its reader."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from ...errors import DataError
from .arrays import read_npy, read_parquet
from .images import IMAGE_SUFFIXES, METADATA_NAMES, read_images, read_listed_images
from .options import ReadOptions
from .records import read_records
from .tables import read_table
from .text import decoded, read_lines
from .workbooks import read_workbook

_TEXT_READERS = {"csv": read_table, "tsv": read_table, "json": read_records, "jsonl": read_records, "txt": read_lines}
_BINARY_READERS = {"xlsx": read_workbook, "parquet": read_parquet, "npy": read_npy}
_FORMATS = (*_TEXT_READERS, *_BINARY_READERS)
_ALIASES = {"ndjson": "jsonl", "text": "txt", "tab": "tsv", "pq": "parquet"}


def format_of(path: Path) -> str | None:
    """The format that the file's name states, if it is one of ours."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    name = _ALIASES.get(suffix[1:], suffix[1:])
    return "image" if suffix in IMAGE_SUFFIXES else name if name in _FORMATS else None


def read_batches(path: Path, options: ReadOptions) -> Iterable[pa.RecordBatch]:
    """The rows at `path`, in batches of one schema."""
    if not path.exists():
        raise DataError(f"There is no file or folder {str(path)!r}. The working folder is {Path.cwd()}.")
    name = _ALIASES.get(options.format, options.format) if options.format else format_of(path)
    if listing := next((path / each for each in METADATA_NAMES if (path / each).is_file()), None):
        return read_listed_images(listing, list(read_batches(listing, options)))
    if path.is_dir() or name == "image":
        return read_images(path)
    if name in _BINARY_READERS:
        return _BINARY_READERS[name](path, options)
    if name not in _TEXT_READERS:
        raise DataError(f"{path} isn't in a known format. Save it as one of {', '.join(_FORMATS)}, or set `format`.")
    with pa.input_stream(path) as stream:  # Arrow unpacks a file whose name ends in `.gz`.
        text = decoded(stream.read(), path, options.encoding)
    return list(_TEXT_READERS[name](text, path, dataclasses.replace(options, format=name)).to_batches())
