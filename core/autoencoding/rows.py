"""Whole batches from a data set, with the rows' numbers for error messages, and a cache of decoded rows."""

import itertools
import logging
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor
from transformers.trainer_utils import has_length

from ...collators.autoencoder import AutoencoderCollator, Decoded
from ...collators.autoencoder_columns import Columns
from ...collators.columns import collate_column

logger = logging.getLogger(__name__)


def in_batches(dataset: Any, collator: Any, cache_bytes: int = 0, workers: int = 0) -> Any:
    """`dataset` as our collator reads it best. Any other collator, or a subclass of ours, gets plain rows."""
    if isinstance(dataset, torch.utils.data.IterableDataset):
        return dataset
    if not hasattr(dataset, "__getitem__"):
        return PlainStream(dataset)
    if type(collator) is not AutoencoderCollator or not has_length(dataset):
        return dataset
    if cache_bytes > 0:
        if not is_plain_table(dataset) or collator.processing_class is not None:
            logger.info("Decoded rows aren't cached: the data set or the processing_class may vary them.")
        elif workers:
            logger.info("Decoded rows aren't cached: each of the loader's workers would fill a cache of its own.")
        else:
            return DecodedRows(dataset, collator, cache_bytes)
    return ColumnBatches(dataset, collator)


class ReadsColumns(torch.utils.data.Dataset[Any]):
    """A data set of ours that makes a whole batch at once."""

    def columns_at(self, indices: Any) -> Columns:
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        """The loader calls this, for a data set that shuffles itself."""

    def select(self, indices: Any) -> Any:
        return torch.utils.data.Subset(self, indices.tolist())

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        values = self.columns_at(indices).values
        return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]


class PlainStream(torch.utils.data.IterableDataset[Any]):
    """Any iterable, as a data set."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)


class Replayed:
    """An iterator whose first rows can be looked at before training, and still be trained on.

    Attributes:
        keeps: While this is set, the rows that are read are kept, and each pass starts from the first.
    """

    def __init__(self, rows: Iterator[Any]) -> None:
        self._rows, self.keeps = rows, True

    def __iter__(self) -> Iterator[Any]:
        if not self.keeps:
            return self._rows
        self._rows, twin = itertools.tee(self._rows)
        return twin


def replayed(rows: Any) -> Any:
    """`rows`, in a form that reading doesn't use up."""
    is_one_pass = isinstance(rows, Iterator) and not isinstance(rows, torch.utils.data.IterableDataset)
    return Replayed(rows) if is_one_pass else rows


class ColumnBatches(torch.utils.data.Dataset[Any]):
    """A map-style data set that hands `AutoencoderCollator` a batch's columns."""

    def __init__(self, dataset: Any, collator: AutoencoderCollator) -> None:
        self.dataset = dataset
        self._table: Any = _with_raw_images(dataset, collator) if is_plain_table(dataset) else None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __getitems__(self, indices: list[int]) -> Columns | Decoded:
        return self._columns(indices)

    def set_epoch(self, epoch: int) -> None:
        if isinstance(self.dataset, ReadsColumns):
            self.dataset.set_epoch(epoch)

    def _columns(self, indices: list[int]) -> Columns:
        if self._table is not None:
            return Columns(dict(self._table[indices]), indices)
        if isinstance(self.dataset, ReadsColumns):
            return self.dataset.columns_at(indices)
        fetch = getattr(self.dataset, "__getitems__", None)
        return Columns.of_rows(fetch(indices) if fetch else [self.dataset[index] for index in indices], indices)


class DecodedRows(ColumnBatches):
    """Keeps the rows of a plain table as they are first decoded, as many as fit in `budget` bytes."""

    def __init__(self, dataset: datasets.Dataset, collator: AutoencoderCollator, budget: int) -> None:
        super().__init__(dataset, collator)
        self._collator, self._budget = collator, budget
        self._layout: Decoded | None = None
        self._stored: dict[str, Tensor] = {}
        self._filled = np.zeros(len(dataset), dtype=bool)
        self._uncached: Any = None

    def __getitems__(self, indices: list[int]) -> Columns | Decoded:
        if not self._budget:
            return self._columns(indices)
        rows = np.asarray(indices)
        missing = ~self._filled[rows]
        if not missing.any():
            return self._read(rows)
        fresh = self._collator._decode(self._columns(rows[missing].tolist()))
        if self._layout is None:
            self._allocate(fresh)
        if not self._budget or not all(_fits(fresh.batch.get(name), store) for name, store in self._stored.items()):
            logger.info("Decoded rows aren't cached: their shape or type varies, or none fits in decoded_cache_mb.")
            self._budget, self._stored = 0, {}
            return self._columns(indices)
        self._write(rows[missing], fresh)
        if missing.all():
            return fresh
        decoded = self._read(np.where(missing, 0, rows))
        for name in self._stored:
            decoded.batch[name][torch.from_numpy(missing)] = fresh.batch[name]
        decoded.batch.update(self._read_uncached(indices))
        return decoded

    def _allocate(self, first: Decoded) -> None:
        self._layout = replace(first, batch=dict.fromkeys(first.batch))
        # Any other column may be padded to its batch, or be of any size, so it is read from the table each time.
        kept = {
            name: values
            for name, values in first.batch.items()
            if name in first.sources or (isinstance(values, Tensor) and values.ndim == 1)
        }
        capacity = min(len(self), self._budget // max(1, sum(values[0].nbytes for values in kept.values())))
        others = [name for name in first.batch if name not in kept]
        if (
            first.input_type in ("sequence", "signal")
            or not capacity
            or not set(others) <= set(self.dataset.column_names)
        ):
            self._budget = 0
            return
        self._stored = {name: values.new_empty(capacity, *values.shape[1:]) for name, values in kept.items()}
        self._uncached = self._table.select_columns(others) if others else None

    def _write(self, rows: np.ndarray[Any, Any], fresh: Decoded) -> None:
        for name, store in self._stored.items():
            fits = rows < len(store)
            store[torch.from_numpy(rows[fits])] = fresh.batch[name][torch.from_numpy(fits)]
            self._filled[rows[fits]] = True

    def _read(self, rows: np.ndarray[Any, Any]) -> Decoded:
        assert self._layout is not None
        index = torch.from_numpy(rows)
        stored = {name: store.index_select(0, index) for name, store in self._stored.items()}
        return replace(self._layout, batch=self._layout.batch | stored | self._read_uncached(rows.tolist()))

    def _read_uncached(self, indices: Sequence[int]) -> dict[str, Any]:
        columns = {} if self._uncached is None else self._uncached[indices]
        return {name: collate_column(name, list(each), dtype=self._collator.dtype) for name, each in columns.items()}


def first_of(data: Any) -> Any:
    """A data set, or the first of a dict of them."""
    return next(iter(data.values())) if isinstance(data, dict) else data


def is_indexable(dataset: Any) -> bool:
    """Whether any row can be read, without using up a stream."""
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
    return not is_stream and hasattr(dataset, "__getitem__") and has_length(dataset)


def is_plain_table(dataset: Any) -> bool:
    """Whether a row is the same on every read. A transform or a subclass may draw random numbers."""
    return type(dataset) is datasets.Dataset and dataset.format["type"] in (None, "numpy", "torch")


def some_rows(rows: Any, numbers: Any) -> Any:
    if isinstance(rows, datasets.Dataset | ReadsColumns):
        return rows.select(numbers)
    return torch.utils.data.Subset(rows, numbers.tolist())


def spread(rows: Any, most: int) -> Any:
    """Rows from all over the data set, which may be sorted."""
    return some_rows(rows, np.linspace(0, len(rows) - 1, min(len(rows), most)).round().astype(int))


def with_column(rows: Any, name: str, values: Any) -> Any:
    """A table's rows with one more column."""
    if not is_plain_table(rows):
        return [{**rows[number], name: value} for number, value in enumerate(values.tolist())]
    # `add_column` would hash the table, and write a choice of its rows to the disk.
    table = rows.with_format("arrow", rows.format["columns"])[:].append_column(name, [values])
    features = {each: rows.features.get(each, datasets.Value("int64")) for each in table.column_names}
    info = datasets.DatasetInfo(features=datasets.Features(features))
    return datasets.Dataset(table.replace_schema_metadata(), info, fingerprint=uuid.uuid4().hex)


def _with_raw_images(table: datasets.Dataset, collator: AutoencoderCollator) -> datasets.Dataset:
    """`table`, with its images left for the collator to decode: it is faster, and names the row of a broken file."""
    images = {name: feature for name, feature in table.features.items() if isinstance(feature, datasets.Image)}
    if not images:
        return table
    # The array formats turn a palette image into its indices, and CMYK into four unnamed channels.
    table = table.with_format(None, table.format["columns"], table.format["output_all_columns"])
    # With no input named, an image column is the input, or the collator refuses the rows as ambiguous.
    named = collator.input_column or (collator.input_argument if collator.input_argument in table.features else None)
    for name, feature in images.items():
        if feature.mode is None and (named is None or name in (named, collator.target_column)):
            table = table.cast_column(name, datasets.Image(decode=False))
    return table


def _fits(values: Any, store: Tensor) -> bool:
    return isinstance(values, Tensor) and values.dtype == store.dtype and values.shape[1:] == store.shape[1:]
