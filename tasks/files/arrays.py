"""Parquet and `.npy`, which state their own types."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import DataError
from .columns import column_names
from .images import check_image_column
from .limits import STREAMED, require_within

BATCH_BYTES = 2**21


def read_parquet(path: Path) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path, buffer_size=BATCH_BYTES, pre_buffer=False) as file:
        schema, metadata = file.schema_arrow, file.metadata
        names = column_names(schema.names, path)
        size = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
        # That counts a repeated value once, so the first rows are measured too.
        size = max([size, *(top.nbytes * metadata.num_rows // len(top) for top in islice(file.iter_batches(16), 1))])
        # A list adds two names to a column's path, and one level of repetition.
        levels = max((leaf.path.count(".") - leaf.max_repetition_level for leaf in file.schema), default=0)
        width = metadata.num_columns
        require_within(STREAMED, path, bytes=size, columns=width, cells=width * metadata.num_rows, levels=levels)
        rows = min(max(BATCH_BYTES * metadata.num_rows // max(size, 1), 1), 4096)
        first_row = 0
        for batch in file.iter_batches(rows):
            for column in batch.columns:
                check_image_column(column, path, first_row)
            first_row += len(batch)
            # The metadata holds the features that `datasets` saved: images and class names.
            yield batch.rename_columns(names).replace_schema_metadata(schema.metadata)


def read_npy(path: Path) -> Iterator[pa.RecordBatch]:
    """A row for each entry of the first axis, in the column `features`. A record array has a column a field."""
    whole = _mapped(path)
    require_within(STREAMED, path, bytes=whole.nbytes, cells=whole.size, levels=whole.ndim - 1)
    rows = max(BATCH_BYTES // max(whole[:1].nbytes, 1), 1)
    for start in range(0, len(whole), rows):
        # Mapped afresh, so that the pages already read are let go.
        part = _mapped(path)[start : start + rows]
        if part.dtype.names:
            names = column_names(part.dtype.names, path)
            yield pa.record_batch([_column(part[field]) for field in part.dtype.names], names=names)
        else:
            yield pa.record_batch({"text" if part.dtype.kind == "U" else "features": _column(part)})


def _mapped(path: Path) -> np.ndarray[Any, Any]:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        fix = "Save it again with `numpy.save`; arrays of Python objects are never loaded."
        raise DataError(f"{path} isn't a whole array of numbers or strings ({error}). {fix}") from None
    if array.ndim == 0 or 0 in array.shape[1:]:
        raise DataError(f"{path} has the shape {array.shape}. Save an array with one row for each example.")
    return array


def _column(array: np.ndarray[Any, Any]) -> pa.Array:
    column = pa.array(np.array(array, dtype=array.dtype.newbyteorder("="), order="C").reshape(-1))
    for length in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, length)
    return column
