"""Which normal rows train the model, and which show how it does on rows that it has never seen."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...collators.autoencoder_columns import MEMBER
from .rows import is_indexable, some_rows, with_column
from .windows import Windows

MOST_HELD_OUT = 10_000

_FEWEST_TO_SPLIT = 50


class Split(NamedTuple):
    """`held` is None if the rows are too few to spare any. Unless it is windows, it is `source` at `held_numbers`."""

    trained: Any
    held: Any
    source: Any = None
    held_numbers: Any = None


def hold_out(rows: Any, seed: int) -> Split:
    """Keep a tenth out of training: random rows, or whole stretches of a series."""
    if isinstance(rows, Windows):
        inside = rows.count(_scored_steps(rows, one_in=10))
        trained, held = rows.select(inside == 0), rows.select(inside == rows.length)
        return Split(trained, held) if len(trained) and len(held) else Split(rows, None)
    if not is_indexable(rows) or len(rows) < _FEWEST_TO_SPLIT:
        return Split(rows, None)
    spared, kept = map(np.sort, np.split(_shuffled(len(rows), seed), [min(len(rows) // 10, MOST_HELD_OUT)]))
    return Split(some_rows(rows, kept), some_rows(rows, spared), rows, spared)


def cross_validate(rows: Any, members: int, seed: int) -> Split:
    """Give each member of an ensemble all rows but one fold. Each row is held out from the member that lacks it."""
    if isinstance(rows, Windows):
        stretches = rows.stretches
        inside = np.stack([rows.count(stretches % members == member) for member in range(members)], axis=1)
        trains, holds = inside == 0, (inside == rows.length) & _are_scored(rows)[:, None]
    else:
        order = _shuffled(len(rows), seed)[:, None]
        trains = order % members != np.arange(members)
        holds = ~trains & (order < MOST_HELD_OUT)
    if not trains.any(0).all():
        trains, holds = np.ones_like(trains), np.zeros_like(holds)
    held = _for_members(rows, holds) if holds.any() else None
    return Split(_for_members(rows, trains), held, rows, holds.nonzero()[0])


def _for_members(rows: Any, pairs: Any) -> Any:
    """A row for each `(row, member)` that is marked."""
    numbers, members = pairs.nonzero()
    chosen = some_rows(rows, numbers)
    return replace(chosen, members=members) if isinstance(rows, Windows) else with_column(chosen, MEMBER, members)


def enough_of(rows: Any) -> Any:
    """About `MOST_HELD_OUT` examples from all over a data set, whose first rows may be of one machine or month."""
    if not is_indexable(rows) or len(rows) <= MOST_HELD_OUT:
        return rows
    if isinstance(rows, Windows):
        return rows.select(scored) if (scored := _are_scored(rows)).any() else rows
    return some_rows(rows, np.sort(_shuffled(len(rows), 0)[:MOST_HELD_OUT]))


def _are_scored(windows: Windows) -> Any:
    return windows.count(_scored_steps(windows)) == windows.length


def _scored_steps(windows: Windows, one_in: int = 1) -> Any:
    """Marks evenly spaced stretches, with up to about `MOST_HELD_OUT` steps in all. A short series gives no score."""
    stretches = windows.stretches
    usable, sizes = np.unique(stretches[~windows.is_short], return_counts=True)
    count = max(1, min(len(usable) // one_in, MOST_HELD_OUT * len(usable) // sizes.sum()))
    return np.isin(stretches, usable[((np.arange(count) + 0.5) * len(usable) / count).astype(int)])


def _shuffled(count: int, seed: int) -> Any:
    return np.random.RandomState(seed % 2**32).permutation(count)
