"""From a path to its reader."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from ...errors import DataError
from .arrays import read_npy, read_parquet
from .delimited import read_delimited
from .images import IMAGE_SUFFIXES, METADATA_NAMES, read_images, read_listed_images
from .options import ReadOptions
from .records import read_records
from .text import decoded, read_lines, unpacked
from .workbooks import read_workbook

_FORMATS = ("csv", "tsv", "xlsx", "json", "jsonl", "txt", "parquet", "npy")
_ALIASES = {"ndjson": "jsonl", "text": "txt", "tab": "tsv", "pq": "parquet"}


def format_of(path: Path, stated: str | None = None) -> str | None:
    """The format that is `stated`, or else that the file's name states, if it is one of ours."""
    suffix = f".{stated}" if stated else Path(path.name.lower().removesuffix(".gz").removesuffix(".zip")).suffix
    name = _ALIASES.get(suffix[1:], suffix[1:])
    return "image" if suffix in IMAGE_SUFFIXES else name if name in _FORMATS else None


def read_batches(path: Path, options: ReadOptions) -> Iterable[pa.RecordBatch]:
    """The rows at `path`, in batches of one schema."""
    if not path.exists():
        raise DataError(f"There is no file or folder {str(path)!r}. The working folder is {Path.cwd()}.")
    if listing := next((path / each for each in METADATA_NAMES if (path / each).is_file()), None):
        return read_listed_images(listing, list(read_batches(listing, options)))
    if (name := format_of(path, options.format)) == "image" or path.is_dir():
        return read_images(path)
    if name is None:
        raise DataError(f"{path} isn't in a known format. Save it as one of {', '.join(_FORMATS)}, or set `format`.")
    if name in ("parquet", "npy"):
        return read_parquet(path) if name == "parquet" else read_npy(path)
    if name == "xlsx":
        return list(read_workbook(path, options).to_batches())
    text, options = decoded(unpacked(path), path, options.encoding), options.model_copy(update={"format": name})
    read = {"csv": read_delimited, "tsv": read_delimited, "txt": read_lines}.get(name, read_records)
    return list(read(text, path, options).to_batches())
