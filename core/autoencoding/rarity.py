"""How rare each of a row's values is in its own column.

An autoencoder's error finds a combination that is wrong. It misses a row between two clusters, a row that goes on along
the data's own direction, and a sensor that is stuck, all of which are easy to reconstruct.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...collators.autoencoder_table import Floats, Number, Table

# A histogram's grid and smoothing, in units of its column's spread.
_GRID = np.linspace(-6, 6, 97)
_KERNEL = np.exp(-0.5 * ((_GRID[:, None] - _GRID) / 0.25) ** 2)
# A value that is in a gap, or beyond all others, counts as this much rarer than it would be in a Gaussian.
_MOST_BEYOND_GAUSSIAN = 10.0
# A standardised value whose deviation in a window is below this is at rest.
_AT_REST = 1e-3

Counted: TypeAlias = bool | NDArray[np.int64]
"""Whether values are among those of a histogram. If they are a series', the stretch that each is in."""


@dataclass(frozen=True)
class Histogram:
    centre: float
    spread: float
    counts: list[int]

    @classmethod
    def of(cls, values: Floats) -> "Histogram":
        values = values[~np.isnan(values)]
        if not len(values):
            return cls(0.0, 1.0, [0] * len(_GRID))
        low, centre, high = np.quantile(values, [0.05, 0.5, 0.95])
        # The ends are clipped so that a few anomalies don't widen the grid. That takes a tenth off a Gaussian's spread.
        spread = values.clip(low, high).std() / 0.9 if high > low else values.std() if np.ptp(values) else 1.0
        bins = _bins((values - centre) / spread)
        counts = np.bincount(bins[(bins >= 0) & (bins < len(_GRID))], minlength=len(_GRID))
        return cls(float(centre), float(spread), counts.tolist())

    def rarity(self, values: Floats, counted: Counted) -> Floats:
        """-2 log of the density over its peak, which for a Gaussian is the squared z-score. It is 0 for NaN.

        A value that was counted is taken out again, or it would look commoner than a new one. So is its whole
        stretch of a series, because its neighbours resemble it.
        """
        if not any(self.counts):
            return np.zeros_like(values)
        bins = _bins(np.nan_to_num((values - self.centre) / self.spread))
        nearest = bins.clip(0, len(_GRID) - 1)
        if isinstance(counted, bool):
            density = _KERNEL @ self.counts
            own, peak = density[nearest] - counted, density.max()
        else:
            stretches, is_counted = np.unique(counted, return_inverse=True)[1], (bins == nearest) & ~np.isnan(values)
            others = np.tile(self.counts, (stretches.max() + 1, 1))
            np.subtract.at(others, (stretches[is_counted], bins[is_counted]), 1)
            densities = others.clip(0) @ _KERNEL
            own, peak = densities[stretches, nearest], densities.max(1).clip(1)[stretches]
        rarity = -2 * np.log((own * (bins == nearest)).clip(1e-30) / peak)
        return np.where(np.isnan(values), 0, np.minimum(rarity, _GRID[nearest] ** 2 + _MOST_BEYOND_GAUSSIAN))

    def below(self, values: Floats, counted: Counted) -> Floats:
        """The rarity of the values that are below the centre, and 0 for the others."""
        return np.where(values < self.centre, self.rarity(values, counted), 0)


@dataclass(frozen=True)
class Rarity:
    """For each numeric column, a histogram of its values, and in a time series of how much they move."""

    values: dict[str, Histogram]
    movement: list[dict[str, Histogram]]

    @classmethod
    def of(cls, table: Table, rows: Floats, movement: Floats | None) -> "Rarity":
        def fitted(values: Floats) -> dict[str, Histogram]:
            return {name: Histogram.of(column) for name, column in _numbers(table, values).items()}

        return cls(fitted(rows), [fitted(each) for each in _logs(movement)])

    def by_column(self, table: Table, rows: Floats, movement: Floats | None, counted: Counted) -> Floats:
        """A number for each row and column."""
        moves = [(own, _numbers(table, each)) for own, each in zip(self.movement, _logs(movement), strict=False)]
        parts = []
        for column, values in zip(table.columns, table.split(rows), strict=True):
            if not isinstance(column, Number):
                parts.append(np.nan_to_num(values) @ (-2 * np.log(np.divide(column.fills, max(column.fills)))))
                continue
            parts.append(self.values[column.name].rarity(values[:, 0], counted))
            if moves:  # A column that moves more than usual shows in its error.
                parts[-1] += np.max([own[column.name].below(new[column.name], counted) for own, new in moves], 0)
        return np.stack(parts, axis=1)


def _logs(movement: Floats | None) -> list[Floats]:
    return [] if movement is None else list(np.log(movement + _AT_REST))


def _bins(standard: Floats) -> Any:
    return np.rint((standard - _GRID[0]) / (_GRID[1] - _GRID[0])).clip(-1, len(_GRID)).astype(int)


def _numbers(table: Table, rows: Floats) -> dict[str, Floats]:
    pairs = zip(table.columns, table.split(rows), strict=True)
    return {column.name: values[:, 0] for column, values in pairs if isinstance(column, Number)}
