"""From the errors of a table's rows to their anomaly scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...collators.autoencoder_table import Floats, Number, Table
from .anomalies import Labels, Scores
from .description import Description

# A value that training never had has no distance from the others. It counts as 1,000 standard deviations.
_ERROR_OF_UNSEEN = 1e6
_WEIGHT_OF_RARITY = 1.5
# A column that is reconstructed almost exactly must not decide the score alone.
_SHARE_OF_MEAN_ERROR = 0.1


@dataclass
class RowErrors:
    """
    Attributes:
        squares: The squared error of each entry, and 0 for a missing one.
        rows: The encoded rows, with NaN for what is missing.
        movement: In a time series, how much each entry moves around its row.
        stretches: In a time series, the stretch that each row is in.
    """

    squares: Floats
    rows: Floats
    labels: list[Labels]
    movement: Floats | None = None
    stretches: Any = None


def typical_errors(batches: list[RowErrors], table: Table) -> list[float]:
    """The unit in which each column's error is measured: about its mean on these rows."""
    sums = sum(np.nan_to_num(by_column(table, each.squares)).sum(0) for each in batches)
    counts = sum((by_column(table, ~np.isnan(each.rows)) > 0).sum(0) for each in batches)
    return [float(unit) for unit in error_units(sums, counts)]


def error_units(sums: Any, counts: Any) -> Any:
    """The same from the errors' sums and counts, whose last axis is the columns."""
    means = sums / np.maximum(counts, 1)
    return means + _SHARE_OF_MEAN_ERROR * means.mean(-1, keepdims=True) + 1e-12


def table_scores(errors: RowErrors, table: Table, description: Description, were_counted: bool = False) -> Scores:
    """`were_counted` says that the rows are among those that the histograms were made from."""
    rows, is_unseen = errors.rows, unseen_values(errors.rows, table, description)
    pairs = zip(table.columns, table.split(rows), strict=True)
    is_measured = [~np.isnan(values[:, 0]) for column, values in pairs if isinstance(column, Number)]
    parts, counts = by_column(table, errors.squares), (~np.isnan(rows)).sum(1)
    if description.rarity is not None:
        is_present = by_column(table, ~np.isnan(rows)) > 0
        counted = errors.stretches if were_counted and errors.stretches is not None else were_counted
        rarity = description.rarity.by_column(table, rows, errors.movement, counted)
        parts = parts / (description.typical_errors or 1) + _WEIGHT_OF_RARITY * rarity * is_present
        counts = is_present.sum(1)
    parts = parts + _ERROR_OF_UNSEEN * is_unseen
    has_score = np.any(is_measured, axis=0) if is_measured else counts > 0
    totals = np.where(has_score, parts.sum(1), np.nan)
    unseen = [[table.columns[n].name for n in np.flatnonzero(row).tolist()] for row in is_unseen]
    shares = parts / totals.clip(np.finfo(float).tiny)[:, None]
    return Scores((totals / counts.clip(1)).tolist(), errors.labels, [shares], unseen)


def unseen_values(rows: Floats, table: Table, description: Description) -> Any:
    """For each row and column, whether it holds a value that training never had."""
    is_unseen = []
    for column, values in zip(table.columns, table.split(rows), strict=True):
        if isinstance(column, Number):
            differs = np.abs(values[:, 0] - column.fills[0]) > 1e-6
            is_unseen.append(differs & (column.name in description.constant_columns))
        else:
            is_unseen.append((values.sum(1) == 0) & (column.name not in description.open_columns))
    return np.stack(is_unseen, axis=1)


def by_column(table: Table, entries: np.ndarray) -> Floats:
    return np.stack([part.sum(1) for part in table.split(entries)], axis=1)
