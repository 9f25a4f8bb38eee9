"""Text files: opening one in its encoding, and reading it a line at a time."""

import codecs
import io
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO, TypeVar

import charset_normalizer
import pyarrow as pa

from ...errors import DataError
from .options import MAX_ROW_CHARACTERS, ReadOptions

logger = logging.getLogger(__name__)

Row = TypeVar("Row")

BATCH_SIZE = 2**20
"""Characters or bytes held at once. Memory doesn't grow with the file."""

# Among all code pages, a short Western text often passes for another language's.
_NARROW, _WIDE = ["cp1252", "latin_1"], ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]


def find_encoding(path: Path) -> str:
    """The encoding of the file, judged by the first block that plain ASCII doesn't explain."""
    with pa.input_stream(path) as stream:
        while (block := stream.read(BATCH_SIZE)).isascii() and b"\0" not in block:
            if not block:
                return "utf_8"
        block += (more := stream.read(4096))
    is_wide = block.startswith((codecs.BOM_LE, codecs.BOM_BE)) or block.count(0) > len(block) / 5
    # Valid UTF-8 isn't put to the detector, which takes some of it for cp1252.
    with suppress(UnicodeError):
        codecs.getincrementaldecoder("utf_8")().decode(block, final=len(more) < 4096)
        if not is_wide:
            return "utf_8"
    match = charset_normalizer.from_bytes(block, cp_isolation=_WIDE if is_wide else _NARROW, threshold=0.5).best()
    if match is None:
        raise DataError(f"{path} isn't UTF-8, UTF-16 or Western European text. Set `encoding`, such as 'cp1251'.")
    if not match.encoding.startswith("utf"):
        logger.warning("%s isn't UTF-8, and is read as %s. If that is wrong, set `encoding`.", path, match.encoding)
    return match.encoding


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    with io.TextIOWrapper(pa.input_stream(path), encoding=encoding) as stream:
        try:
            yield stream
        except UnicodeError as error:
            raise DataError(f"{path} isn't {encoding} throughout ({error}). Set `encoding`, or mend it.") from None


def lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Each line with its `\\n`. Files that were joined have a byte-order mark at the start of any line."""
    with open_text(path, encoding) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise row_too_long(path, number)
            yield line.lstrip("\ufeff")


def row_too_long(path: Path, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Look for a quote or bracket that isn't closed, or split the row."
    )


def in_batches(sized_rows: Iterable[tuple[int, Row]]) -> Iterator[list[Row]]:
    """Group `(size, row)` pairs into lists of about `BATCH_SIZE`."""
    batch, total = [], 0
    for size, row in sized_rows:
        batch.append(row)
        total += size + 64  # an empty row takes memory too
        if total >= BATCH_SIZE:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def read_text(path: Path, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    """A row for each line that isn't blank, in the column `text`."""
    blank = 0
    for batch in in_batches((len(line), line) for line in lines(path, options.encoding)):
        texts = [line.removesuffix("\n") for line in batch if line.strip()]
        blank += len(batch) - len(texts)
        yield pa.record_batch({"text": pa.array(texts, pa.string())})
    if blank:
        logger.warning("%s: left out %d blank lines.", path, blank)
