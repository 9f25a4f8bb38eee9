"""Name the data set that has no rows."""

from collections.abc import Iterator
from contextlib import contextmanager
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


class BatchCounter(TrainerCallback):
    """Counts an evaluation's batches. Upstream's count of samples stays 0 for a stream without tensors."""

    batches = 0

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        self.batches += 1


@contextmanager
def naming_empty_stream(name: str) -> Iterator[None]:
    """A stream shows itself empty only when read, and accelerate's error for that names nothing."""
    try:
        yield
    except ValueError as error:
        if not str(error).startswith("Batch does not contain any data"):
            raise
        raise no_rows(name) from error
