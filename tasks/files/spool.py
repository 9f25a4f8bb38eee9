"""Rows that wait on the disk, because a column's type is known only once the whole file was read."""

import mmap
from collections.abc import Iterable
from tempfile import TemporaryFile

import pyarrow as pa


def spooled(tables: Iterable[pa.Table]) -> list[pa.Table]:
    """The same tables, mapped from a temporary file so that they need not fit in memory."""
    count = 0
    with TemporaryFile() as file:
        for table in tables:
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
            count += 1
        file.flush()
        source = pa.BufferReader(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if count else b"")
    return [pa.ipc.open_stream(source).read_all() for _ in range(count)]
