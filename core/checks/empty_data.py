"""Name the data set that has no rows."""

from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from ...errors import DataError


def no_rows(name: str) -> DataError:
    return DataError(f"{name} has no rows. Check the filter or split that made it.")


def require_rows(dataset: Any, name: str) -> None:
    """Raise `DataError` if `dataset`, or one in a dict of them, is known to be empty."""
    if isinstance(dataset, dict):
        for key, value in dataset.items():
            require_rows(value, f"{name}[{key!r}]")
    elif not isinstance(dataset, str) and has_length(dataset) and len(dataset) == 0:
        raise no_rows(name)


def require_batches(loader: Any, dataset: Any, name: str) -> None:
    """Raise `DataError` if `dataloader_drop_last` has left `loader` nothing."""
    if has_length(loader) and len(loader) == 0:
        raise DataError(
            f"{name} has {len(dataset)} rows, too few for one batch, and dataloader_drop_last drops them all. "
            "Lower the batch size."
        )


class BatchCounter(TrainerCallback):
    """Counts an evaluation's batches. Upstream's count of samples stays 0 for a stream without tensors."""

    batches = 0

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        self.batches += 1
