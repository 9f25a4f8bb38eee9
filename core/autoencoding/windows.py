"""A table's consecutive rows as windows, and the windows' results as rows again."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from ...collators.autoencoder_columns import MEMBER, WINDOW, Columns
from ...collators.autoencoder_table import Floats, Table
from ...errors import DataError
from .rows import ReadsColumns
from .tables import PLACE, encoded
from .time_order import SERIES_SPAN, with_places

_STRETCHES = 20
_LONGEST_STRETCH = 500


@dataclass(eq=False)
class Windows(ReadsColumns):
    """Windows of `length` steps on one timeline, which holds the series one after another.

    A step has no row where that was left out as an anomaly, or where a series is shorter than a window. Its values are
    then missing.

    Attributes:
        source: The table's rows.
        values: Each step's encoded row, with NaN for what is missing.
        rows: Each step's number in `source`, or -1.
        series: The number of each step's series.
        is_short: Whether each step's series is shorter than a window.
        conditions: Each step's value in the columns that `forward` takes beside the input.
        starts: The first step of each window.
        members: The member of an ensemble that each window is for.
    """

    source: Any
    values: Floats
    rows: Any
    series: Any
    is_short: Any
    conditions: dict[str, Any]
    length: int
    starts: Any
    members: Any = None

    @classmethod
    def of(cls, data: Any, table: Table, settings: Any, conditions: Collection[str] = ()) -> "Windows":
        """Every window that holds a row of `data`, and lies within one series."""
        source, length = with_places(data, settings), settings.window
        columns = source.with_format("pandas", [PLACE, *(name for name in conditions if name in source.column_names)])[
            :
        ]
        numbers, ranks = np.divmod(columns.pop(PLACE).to_numpy(), SERIES_SPAN)
        numbers, ranks = pd.factorize(numbers, sort=True)[0], pd.Series(ranks)
        ranks -= ranks.groupby(numbers).transform("min")
        spans = ranks.groupby(numbers).max().to_numpy() + 1
        if spans.max() < length:
            raise DataError(
                f"The model takes windows of {length} rows, but the longest series has only {spans.max()}. To score "
                f"the newest rows, pass the {length - 1} before them too. To train on such series, lower `window`."
            )
        sizes = spans.clip(length)
        steps = (sizes.cumsum() - sizes)[numbers] + ranks.to_numpy()
        rows, values = np.full(sizes.sum(), -1), np.full((sizes.sum(), len(table.fills)), np.nan)
        rows[steps], values[steps] = np.arange(len(source)), encoded(source, table)
        series = np.repeat(np.arange(len(sizes)), sizes)
        beside = {name: cells.to_numpy()[rows] for name, cells in columns.items()}
        starts = np.flatnonzero(series[: 1 - length] == series[length - 1 :])
        self = cls(source, values, rows, series, spans[series] < length, beside, length, starts)
        return self.select(np.flatnonzero(self.count(rows >= 0)))

    def __len__(self) -> int:
        return len(self.starts)

    def columns_at(self, indices: Any) -> Columns:
        steps = self.starts[indices, None] + np.arange(self.length)
        values = {name: cells[steps].tolist() for name, cells in self.conditions.items()}
        if self.members is not None:
            values[MEMBER] = self.members[indices].tolist()
        return Columns({WINDOW: self.values[steps], **values})

    def select(self, indices: Any) -> "Windows":
        return replace(
            self, starts=self.starts[indices], members=None if self.members is None else self.members[indices]
        )

    def count(self, marked: Any) -> Any:
        """How many of each window's steps are `marked`."""
        before = np.concatenate([[0], marked.cumsum()])
        return before[self.starts + self.length] - before[self.starts]

    @property
    def covered(self) -> Any:
        """The steps of the rows that some window holds, in the order of `source`."""
        steps = np.flatnonzero((self._coverage() > 0) & (self.rows >= 0))
        return steps[self.rows[steps].argsort()]

    @property
    def scored_values(self) -> Floats:
        """The covered rows' values, but NaN for a short series. A window that is partly empty inflates the errors."""
        steps = self.covered
        return np.where(self.is_short[steps, None], np.nan, self.values[steps])

    @property
    def stretches(self) -> Any:
        """The number of each step's stretch. None is shorter than a window, or spans two series."""
        series, sizes = self.series, np.bincount(self.series)
        length = max(self.length, min(len(series) // _STRETCHES, max(_LONGEST_STRETCH, 4 * self.length)))
        counts, ranks = (sizes // length).clip(1), np.arange(len(series)) - (sizes.cumsum() - sizes)[series]
        return (counts.cumsum() - counts)[series] + ranks * counts[series] // sizes[series]

    def by_row(self, batches: Iterable[Any]) -> Floats:
        """For each covered row, the mean of its values in the windows. The batches are `(windows, length, width)`."""
        sums, first = np.zeros_like(self.values), 0
        for batch in batches:
            starts, first = self.starts[first : first + len(batch)], first + len(batch)
            # Each member of an ensemble may have the same window, and `+=` would count it once.
            starts, places = np.unique(starts, return_index=True)
            totals = batch if len(starts) == len(batch) else np.add.reduceat(batch, places)
            for offset in range(self.length):
                sums[starts + offset] += totals[:, offset]
        steps = self.covered
        means: Floats = sums[steps] / self._coverage()[steps, None]
        return means

    def ending_at_rows(self) -> torch.Tensor:
        """For each row, the window that ends with it. The first rows of a series get its first window."""
        steps = self.covered
        first = np.searchsorted(self.series, self.series[steps])
        return torch.from_numpy(np.searchsorted(self.starts, np.maximum(steps - self.length + 1, first)))

    def movement(self) -> Floats:
        """For each covered row, each value's deviation in the stillest window that holds it, and the stillest half one.

        The result is `(2, rows, width)`.
        """
        values, series, spans = pd.DataFrame(self.values), self.series, []
        for span in (self.length, max(self.length // 2, 2)):
            deviations = values.groupby(series).rolling(span, min_periods=span - span // 4).std().droplevel(0)
            least = deviations[::-1].groupby(series[::-1]).rolling(span, min_periods=1).min().droplevel(0)
            spans.append(least.sort_index().to_numpy()[self.covered])
        return np.stack(spans)

    def _coverage(self) -> Any:
        edges = np.bincount(self.starts, minlength=len(self.rows) + 1)
        return (edges - np.roll(edges, self.length)).cumsum()[:-1]


def without_short_series(found: pd.DataFrame, examples: Any) -> pd.DataFrame:
    """The report of anomalies, with no flag for a row whose series fills no window."""
    if isinstance(examples, Windows) and (is_short := examples.is_short[examples.covered]).any():
        found.loc[is_short, "reason"] = f"no score: its series is shorter than the window of {examples.length} rows"
        if "is_anomaly" in found:
            found["is_anomaly"] = pd.arrays.BooleanArray(found["is_anomaly"].to_numpy(copy=True), is_short)
    return found
