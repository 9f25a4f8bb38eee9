"""Start training from a chosen place in the data."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

from accelerate import skip_first_batches
from torch.utils.data import DataLoader
from transformers.trainer_utils import has_length

from ..core.upstream.attributes import temporarily


class _LateLoader:
    """The batches of `loader`, epoch after epoch, from where `steps` optimizer steps would have left it."""

    def __init__(self, loader: Any, steps: int, accumulation: int) -> None:
        self.loader, self.dataset = loader, getattr(loader, "dataset", None)
        self.batches = self._from(*self._position(steps, accumulation))

    def __len__(self) -> int:
        # For a stream this raises TypeError, from which `Trainer` learns that the loader has no length.
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return islice(self.batches, len(self.loader) if has_length(self.loader) else None)

    def _position(self, steps: int, accumulation: int) -> tuple[int, int]:
        if not has_length(self.loader):
            return 0, steps * accumulation
        epoch, steps = divmod(steps, math.ceil(len(self.loader) / accumulation))
        return epoch, steps * accumulation

    def _from(self, first_epoch: int, skipped: int) -> Iterator[Any]:
        for epoch in count(first_epoch):
            loader = self.loader
            if hasattr(loader, "set_epoch"):
                loader.set_epoch(epoch)
            if skipped and isinstance(loader, DataLoader) and has_length(loader):
                loader, skipped = skip_first_batches(loader, skipped), 0
            is_empty = True
            for batch in loader:
                is_empty = False
                if skipped:
                    skipped -= 1
                else:
                    yield batch
            if is_empty:
                return


@contextmanager
def skipping_data(trainer: Any, steps: int) -> Iterator[None]:
    """Inside this context, `trainer.train` starts after the data of `steps` steps, whatever step it resumes at."""
    # `Trainer.train` takes neither a loader nor `ignore_data_skip` as an argument, so both are set for the call.
    make_loader, accumulation = trainer.get_train_dataloader, trainer.args.gradient_accumulation_steps
    with (
        temporarily(trainer, get_train_dataloader=lambda: _LateLoader(make_loader(), steps, accumulation)),
        temporarily(trainer.args, ignore_data_skip=True),
    ):
        yield
