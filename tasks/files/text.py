"""Text files, decoded and read a block of lines at a time."""

import codecs
import io
import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import charset_normalizer
import pyarrow as pa

from ...errors import DataError
from .options import MAX_ROW_CHARACTERS, ReadOptions

logger = logging.getLogger(__name__)

BATCH_SIZE = 2**21
"""The number of characters or bytes that a reader takes at a time."""


@dataclass
class TextFile:
    """A file's text as blocks of whole lines. It may be gzipped, and can be iterated more than once."""

    path: Path
    encoding: str | None = None
    limits_lines: bool = True

    def __iter__(self) -> Iterator[str]:
        self.encoding = self.encoding or _encoding_of(self.path)
        limit, done = MAX_ROW_CHARACTERS if self.limits_lines else -1, 0
        size = BATCH_SIZE // 128 + 1  # the block with a table's header is parsed slowly, so the first one is short
        with io.TextIOWrapper(pa.input_stream(self.path), encoding=self.encoding) as stream:
            try:
                while start := stream.read(size):
                    if len(end := stream.readline(limit)) == limit:
                        before = chain(islice(self, done), [start])
                        raise row_too_long(self.path, 1 + sum(block.count("\n") for block in before))
                    done, size = done + 1, BATCH_SIZE
                    # Files that were joined have a byte-order mark at the start of any line.
                    yield (start + end).replace("\n\ufeff", "\n").lstrip("\ufeff")
            except UnicodeError as error:
                raise DataError(f"{self.path} isn't {self.encoding} throughout ({error}). Set `encoding`.") from None


def _encoding_of(path: Path) -> str:
    with pa.input_stream(path) as stream:
        encoding = json.detect_encoding(sample := stream.read(BATCH_SIZE))
        while sample and sample.isascii():
            sample = stream.read(BATCH_SIZE)
        sample += (more := stream.read(4096))
    # Valid Unicode is never put to the detector, which takes some short UTF-8 texts for cp1252.
    with suppress(UnicodeError):
        codecs.getincrementaldecoder(encoding)().decode(sample, final=len(more) < 4096)
        return encoding
    match = charset_normalizer.from_bytes(sample, cp_isolation=["cp1252", "latin_1"], threshold=0.5).best()
    if match is None or encoding != "utf-8":
        raise DataError(f"{path} isn't UTF-8, UTF-16 or Western European text. Set `encoding`, such as 'cp1251'.")
    logger.warning("%s isn't UTF-8, and is read as %s. If that is wrong, set `encoding`.", path, match.encoding)
    return match.encoding


def row_too_long(path: Path, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Look for a quote or bracket that isn't closed, or split the row."
    )


def read_text(blocks: Iterable[str], path: Path, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    """A row for each line that isn't blank, in the column `text`."""
    blank = 0
    for block in blocks:
        lines = block.removesuffix("\n").split("\n")
        texts = [line for line in lines if line.strip()]
        blank += len(lines) - len(texts)
        yield pa.record_batch({"text": pa.array(texts, pa.string())})
    if blank:
        logger.warning("%s: left out %d blank lines.", path, blank)
