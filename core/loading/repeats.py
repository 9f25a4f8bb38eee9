"""The rows that distributed loading repeats to fill the last batch, which must carry no weight."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import IterableDataset
from transformers import Trainer
from transformers.trainer_utils import has_length

from ...losses.base import Batch
from ..batches import count_rows, take_rows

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


def fill_stream(stream: Any, rows_in_all: int) -> FilledStream:
    return (SizedFilledStream if has_length(stream) else FilledStream)(stream, rows_in_all)


class CollateMarked:
    """Collates the rows of a `FilledStream`, and notes in the batch how many are real."""

    def __init__(self, collator: Callable[[list[Any]], Batch]) -> None:
        self.collator = collator

    def __call__(self, marked: list[_Marked]) -> Batch:
        return {**self.collator([each.row for each in marked]), _REAL_ROWS: marked[0].real_rows}


def data_parallel_size(trainer: Trainer) -> int:
    return int(trainer.accelerator.num_processes // trainer.get_tp_size())


def rows_in_all(trainer: Trainer, batch_size: int) -> int:
    """The rows of one batch, over all processes."""
    return batch_size if trainer.accelerator.split_batches else batch_size * data_parallel_size(trainer)


def without_repeats(trainer: Trainer, batch: Batch, batch_size: int) -> tuple[Batch, bool]:
    """The real rows of the batch that the loader has just given, and whether there are any.

    If there are none, one repeated row stays, because every process must take part in the forward pass.
    """
    accelerator, processes = trainer.accelerator, data_parallel_size(trainer)
    loader = accelerator.gradient_state.active_dataloader
    if processes == 1 or loader is None:
        return batch, True

    full = rows_in_all(trainer, batch_size)
    if _REAL_ROWS in batch:
        batch = dict(batch)
        real = batch.pop(_REAL_ROWS)
        loader.remainder = real % full  # so that gathered predictions lose the repeats too
    elif not loader.end_of_dataloader or trainer.args.dataloader_drop_last:
        return batch, True
    elif isinstance(loader, DataLoaderDispatcher):
        real, full = loader.remainder, count_rows(batch) * processes
    elif accelerator.even_batches and has_length(loader.dataset) and not _is_rebalanced(trainer):
        real = len(loader.dataset) % full or full
    else:
        return batch, True

    each = full // processes
    mine = min(each, real - accelerator.process_index // trainer.get_tp_size() * each)
    if mine == each:
        return batch, True
    if count_rows(batch) != each and mine > 0:
        logger.warning("The collator merges rows, so those repeated to fill the last batch can't be left out.")
        return batch, True
    return take_rows(batch, max(mine, 1)), mine > 0


def _is_rebalanced(trainer: Trainer) -> bool:
    """That sampler shares out the rows itself, and accelerate adds none."""
    return bool(getattr(trainer.model, "training", False) and trainer.args.train_sampling_strategy == "batch_rebalance")
