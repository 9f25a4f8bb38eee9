"""From bytes to text, and `.txt` files."""

import io
import json
import logging
from pathlib import Path

import pyarrow as pa
from bs4 import UnicodeDammit

from ...errors import DataError
from .options import ReadOptions

logger = logging.getLogger(__name__)


def decoded(data: bytes, path: Path, encoding: str | None = None) -> str:
    """The text of the file at `path`, with plain line feeds and no byte-order mark."""
    # `detect_encoding` tells UTF-16 from UTF-8 even where there is no byte-order mark.
    given, usual = [encoding] if encoding else [], [json.detect_encoding(data), "cp1252", "latin-1"]
    found = UnicodeDammit(data, user_encodings=given + usual)
    text, used = found.unicode_markup or "", found.original_encoding
    has_fallen_back = len(found.tried_encodings) > 1
    if "\0" in text or (encoding and has_fallen_back):
        fault = "holds a NUL character" if "\0" in text else f"isn't {encoding} text throughout"
        raise DataError(f"{path} {fault}. Save it as UTF-8 text, or set `encoding`.")
    if has_fallen_back:
        logger.warning("%s isn't UTF-8, and is read as %s. If that is wrong, set `encoding`.", path, used)
    text = io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)
    # Files that were joined have a byte-order mark at the start of any line.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff")


def read_lines(text: str, path: Path, options: ReadOptions) -> pa.Table:
    """A row for each line that isn't blank, in the column `text`."""
    lines = text.removesuffix("\n").split("\n")
    texts = [line for line in lines if line.strip()]
    if blank := len(lines) - len(texts):
        logger.warning("%s: left out %d blank lines.", path, blank)
    return pa.table({"text": pa.array(texts, pa.string())})
