"""The rows that distributed loading repeats to fill the last batch, which must carry no weight."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderDispatcher
from torch import Tensor
from torch.utils.data import IterableDataset
from transformers import TrainingArguments
from transformers.trainer_utils import has_length

from ...collators.columns import SIZES
from ...losses.base import Batch
from ..batches import count_rows, take_rows
from .columns import is_flat

logger = logging.getLogger(__name__)

_REAL_ROWS = "trainersmith.real_rows"


class _Marked(NamedTuple):
    row: Any
    real_rows: int


class FilledStream(IterableDataset[_Marked]):
    """A stream whose last batch is filled here, because accelerate's filling leaves no trace of what it repeated."""

    def __init__(self, stream: Iterable[Any], rows_in_all: int) -> None:
        self.stream, self.rows_in_all = stream, rows_in_all

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[_Marked]:
        stream = iter(self.stream)
        while rows := list(itertools.islice(stream, self.rows_in_all)):
            yield from (_Marked(row, len(rows)) for row in itertools.islice(itertools.cycle(rows), self.rows_in_all))


class SizedFilledStream(FilledStream):
    def __len__(self) -> int:
        return len(self.stream)  # type: ignore[arg-type]


def for_each_process(dataset: Any, accelerator: Accelerator, batch_size: int, drop_last: bool) -> Any:
    """`dataset`, or if it is a stream, one that each process reads for itself."""
    loading = accelerator.dataloader_config
    if not isinstance(dataset, IterableDataset) or loading.dispatch_batches:
        return dataset
    # Dispatching from one process fails on strings, and on batches padded to different lengths.
    loading.dispatch_batches = False
    if accelerator.num_processes == 1 or drop_last:
        return dataset
    return (SizedFilledStream if has_length(dataset) else FilledStream)(dataset, rows_in_all(accelerator, batch_size))


class CollateMarked:
    """Collates the rows of a `FilledStream`, and notes in the batch how many are real."""

    def __init__(self, collator: Callable[[list[Any]], Batch]) -> None:
        self.collator = collator

    def __call__(self, marked: list[_Marked]) -> Batch:
        return {**self.collator([each.row for each in marked]), _REAL_ROWS: marked[0].real_rows}


def rows_in_all(accelerator: Accelerator, batch_size: int) -> int:
    """The rows of one batch, over all processes."""
    return batch_size if accelerator.split_batches else batch_size * int(accelerator.num_processes)


def without_repeats(batch: Batch, accelerator: Accelerator, batch_size: int, is_filled: bool) -> tuple[Batch, bool]:
    """The real rows of the batch that the loader has just given, and whether there are any.

    If there are none, one repeated row stays, because every process must take part in the forward pass. `is_filled`
    says whether the loader fills its last batch at all.
    """
    loader, processes = accelerator.gradient_state.active_dataloader, accelerator.num_processes
    if processes == 1 or loader is None:
        return batch, True

    full = rows_in_all(accelerator, batch_size)
    if isinstance(batch, Mapping) and _REAL_ROWS in batch:
        batch = dict(batch)
        real = batch.pop(_REAL_ROWS)
        loader.remainder = real % full  # With this, the gathered predictions lose the repeats too.
    elif not loader.end_of_dataloader or not is_filled:
        return batch, True
    elif isinstance(loader, DataLoaderDispatcher):
        real, full = loader.remainder, count_rows(batch) * processes
    elif accelerator.even_batches and has_length(loader.dataset):
        real = len(loader.dataset) % full or full
    else:
        return batch, True

    each = full // processes
    mine = min(each, real - accelerator.process_index * each)
    if mine == each:
        return batch, True
    if not is_flat(batch):
        logger.warning("The collator makes no dict of columns, so the rows repeated to fill the last batch stay in it.")
        return batch, True
    first = next((value for value in batch.values() if isinstance(value, Tensor) and value.ndim), None)
    has_parts = first is not None and SIZES in batch and not any(batch[SIZES]) and len(first) != each
    if has_parts and mine <= 0:
        return batch, False
    if (count_rows(batch) != each or has_parts) and mine > 0:
        logger.warning("The collator merges rows, so those repeated to fill the last batch can't be left out.")
        return batch, True
    return take_rows(batch, range(max(mine, 1))), mine > 0


def fills_last_batch(args: TrainingArguments, training: bool) -> bool:
    # The rebalancing sampler shares out the rows itself, and accelerate adds none.
    return not (args.dataloader_drop_last or (training and args.train_sampling_strategy == "batch_rebalance"))
