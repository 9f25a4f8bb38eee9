"""How `LossTrainer` loads data differently: every column is kept, and no row counts twice."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset
from transformers import DataCollatorWithPadding

from ..collators.tensor import TensorCollator
from ..core.batches import KeepColumns
from ..core.checks.vocabulary import vocabulary_error, vocabulary_sizes
from ..core.loading.repeats import CollateMarked, data_parallel_size, fill_stream, rows_in_all, without_repeats
from ..core.objective.step import Window
from ..core.upstream.engine import unwrap
from ..core.upstream.stand_ins import lent
from ..losses.base import Batch
from ..losses.term import IGNORE_INDEX
from .safety.mixin import SafeTrainer


class WindowTrainer(SafeTrainer):
    """A trainer that knows all the real rows of an optimizer step before it runs the first."""

    model: nn.Module
    _signature_columns: Any
    _window: Window | None = None
    _fillers: tuple[Batch, ...] = ()

    def _reads_all_columns(self) -> bool:
        """Whether anything here may use a column that `forward` doesn't take."""
        return True

    def _complete_batch(self, batch: Batch) -> Batch:
        """Add or mend columns, whichever collator made the batch, before anything is counted."""
        if "input_ids" in batch and self._safety.run_checks:
            self._check_vocabulary(batch, self._vocabulary_sizes())
        return batch

    def _vocabulary_sizes(self) -> dict[str, int]:
        return vocabulary_sizes(unwrap(self.model))

    def _check_vocabulary(self, batch: Batch, sizes: dict[str, int]) -> None:
        loader = self.accelerator.gradient_state.active_dataloader
        dataset = getattr(loader, "dataset", self.train_dataset if self.is_in_train else None)
        if error := vocabulary_error(batch, sizes, self._single_rows(dataset)):
            raise error

    def _single_rows(self, dataset: Any) -> Iterator[Batch]:
        """Each row as a batch of its own. A stream gives none, since reading it might use it up."""
        if dataset is not None and not isinstance(dataset, IterableDataset):
            self._set_signature_columns_if_needed()
            collator = KeepColumns(self.data_collator, self._signature_columns or (), keep=True)
            yield from (collator([dataset[index]]) for index in range(len(dataset)))

    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        # Where nothing can want them, dropping columns saves decoding them. A transform may want any.
        collator = getattr(self.data_collator, "collator", None)
        known_collator = isinstance(collator, TensorCollator | DataCollatorWithPadding)
        if known_collator and not self._reads_all_columns() and dataset.format["type"] != "custom":
            return super()._remove_unused_columns(dataset, description)
        return dataset

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        return data_collator

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        self._set_signature_columns_if_needed()
        keep = self._reads_all_columns() or not self.args.remove_unused_columns
        wrapped: Callable[[Any], Any] = KeepColumns(self.data_collator, self._signature_columns or (), keep)

        loading = self.accelerator.dataloader_config
        if isinstance(dataset, IterableDataset) and not loading.dispatch_batches:
            # Dispatching from one process fails on strings, and on batches padded to different lengths.
            loading.dispatch_batches = False
            if data_parallel_size(self) > 1 and not self.args.dataloader_drop_last:
                dataset, wrapped = fill_stream(dataset, rows_in_all(self, batch_size)), CollateMarked(wrapped)

        with lent(self, data_collator=wrapped):
            return super()._get_dataloader(dataset, description, batch_size, *args, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        real: list[Batch] = []
        self._fillers = ()

        def batches() -> Iterator[Batch]:
            for loaded in epoch_iterator:
                batch, counts = without_repeats(self, loaded, self._train_batch_size)
                batch = self._complete_batch(batch)
                if counts:
                    real.append(batch)
                else:
                    self._fillers += (batch,)
                yield batch

        self._window = Window(real, self._mean_over_processes)
        return super().get_batch_samples(batches(), num_batches, device)

    def _is_filler(self, batch: Batch) -> bool:
        return any(batch is filler for filler in self._fillers)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        def unlabelled(batch: Batch) -> Batch:
            return {**batch, "labels": torch.full_like(batch["labels"], IGNORE_INDEX)} if "labels" in batch else batch

        counted = [unlabelled(batch) if self._is_filler(batch) else batch for batch in batch_samples]
        return super()._get_num_items_in_batch(counted, device)

    def _mean_over_processes(self, count: torch.Tensor | int) -> torch.Tensor | int:
        if self.accelerator.num_processes == 1 or not self.args.average_tokens_across_devices:
            return count
        local = torch.as_tensor(count, dtype=torch.float32, device=self.args.device)
        total: torch.Tensor = self.accelerator.gather(local.reshape(1)).mean()
        return total
