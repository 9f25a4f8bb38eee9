"""The rows of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import DataError
from ..losses.base import Batch
from ..losses.term import IGNORE_INDEX


def count_rows(batch: Batch) -> int:
    for value in batch.values():
        if isinstance(value, list) or (isinstance(value, Tensor) and value.ndim):
            return len(value)
        if isinstance(value, Mapping) and value:
            return count_rows(value)
    raise DataError(f"The batch has no column with a value for each row. It holds: {', '.join(batch) or 'nothing'}.")


def take_rows(batch: Batch, chosen: Sequence[int]) -> dict[str, Any]:
    """A copy of the `chosen` rows."""
    rows = count_rows(batch)

    def take(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: take(part) for key, part in value.items()}
        if isinstance(value, list) and len(value) == rows:
            return [value[row] for row in chosen]
        return value[list(chosen)] if isinstance(value, Tensor) and value.ndim and len(value) == rows else value

    return {name: take(value) for name, value in batch.items()}


def without_labels(batch: Batch) -> Batch:
    """The batch with nothing to count in its labels."""
    names = [name for name in ("labels", "shift_labels") if isinstance(batch.get(name), Tensor)]
    return {**batch, **{name: torch.full_like(batch[name], IGNORE_INDEX) for name in names}}
