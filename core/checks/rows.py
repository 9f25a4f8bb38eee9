"""Name the row of a data set that a fault in a batch comes from."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import IterableDataset

from ...collators.columns import RowError
from ...errors import DataError

_MOST_ROWS_SEARCHED = 10**6


def numbered_chunks(dataset: Any, size: int = 16, limit: int | None = None) -> Iterator[tuple[list[int], list[Any]]]:
    """The rows in order, with their numbers. A stream gives none, since reading it might use it up."""
    if isinstance(dataset, IterableDataset | Mapping) or not hasattr(dataset, "__len__"):
        return
    count = len(dataset) if limit is None else min(len(dataset), limit)
    for start in range(0, count, size):
        # Row 0 leads each chunk of several, because some faults show only beside another row.
        numbers = sorted({0 if size > 1 else start, *range(start, min(start + size, count))})
        yield numbers, [dataset[number] for number in numbers]


@contextmanager
def naming_rows(dataset: Any, name: str, check: Callable[[list[Any]], None]) -> Iterator[None]:
    """A shuffled batch doesn't know its rows' numbers. After a `RowError`, `check` looks for it in `dataset`."""
    try:
        yield
    except RowError as error:
        for numbers, rows in numbered_chunks(dataset, limit=_MOST_ROWS_SEARCHED):
            try:
                with torch.no_grad():
                    check(rows)
            except RowError as found:
                raise DataError(f"Row {numbers[found.row or 0]} of {name} {found.problem}") from None
        raise DataError(f"In {name}: {error}") from None
