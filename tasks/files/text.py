"""From a file to its text, and `.txt` files."""

import gzip
import io
import logging
import zipfile
from pathlib import Path
from typing import IO

import pyarrow as pa
from bs4 import UnicodeDammit

from ...errors import DataError
from .limits import IN_MEMORY, require_within
from .options import ReadOptions

logger = logging.getLogger(__name__)


def unpacked(path: Path) -> bytes:
    """The bytes of a file, or of the one inside it."""
    require_within(IN_MEMORY, path, bytes=path.stat().st_size)
    suffix = path.suffix.lower()
    with _only_member(path) if suffix == ".zip" else gzip.open(path) if suffix == ".gz" else path.open("rb") as stream:
        # The size that an archive states can be wrong, so a first pass counts the bytes and keeps none.
        while stream.read(2**22):
            require_within(IN_MEMORY, path, bytes=stream.tell())
        stream.seek(0)
        return bytes(stream.read())


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        files = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(files) != 1:
            raise DataError(f"{path} must hold one file, but holds {files[:5]}. Unpack it.")
        return archive.open(files[0])


def decoded(data: bytes, path: Path, encoding: str | None = None) -> str:
    """The text of the file at `path`, with plain line feeds and no byte-order mark."""
    found = UnicodeDammit(data, [encoding] if encoding else [], user_encodings=["utf-8", "cp1252", "latin-1"])
    text, is_first_choice = found.unicode_markup or "", len(found.tried_encodings) <= 1
    if "\0" in text or (encoding and not is_first_choice):
        fault = "holds a NUL character" if "\0" in text else f"isn't {encoding} text throughout"
        raise DataError(f"{path} {fault}. Save it as UTF-8 text, or set `encoding`.")
    if not is_first_choice:
        logger.warning("%s is read as %s. If that is wrong, set `encoding`.", path, found.original_encoding)
    # Files that were joined have a byte-order mark at the start of any line.
    return io.IncrementalNewlineDecoder(None, True).decode(text, True).replace("\n\ufeff", "\n").lstrip("\ufeff")


def read_lines(text: str, path: Path, options: ReadOptions) -> pa.Table:
    """A row for each line that isn't blank, in the column `text`."""
    require_within(IN_MEMORY, path, cells=(lines := text.count("\n") + (not text.endswith("\n"))))
    texts = [line for line in text.split("\n") if line.strip()]
    if blank := lines - len(texts):
        logger.warning("%s: left out %d blank lines.", path, blank)
    return pa.table({"text": pa.array(texts, pa.string())})
