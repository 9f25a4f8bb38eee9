"""The errors that held-out rows would have as new rows.

The model never saw them, but a table's encoding and the combined score's units did. A row with a column's extreme value
widens that column's scale, and looks more ordinary than a new one. So each row is left out of both in turn. In a time
series its whole stretch is, because its neighbours resemble it.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ...collators.autoencoder_table import Floats, Number, Table
from .held_out import Split
from .table_scores import RowErrors, by_column, error_units
from .tables import FEWEST_TO_BE_CONSTANT, encoded
from .windows import Windows


def scale_factors(split: Split, table: Table, is_bounded: bool) -> Floats:
    """For each held-out row and column, how much larger its squared error is in a scale that was fitted without it.

    It is NaN for a value that such an encoding would never have had.
    """
    if isinstance(windows := split.held, Windows):
        rows, groups, held = windows.values, windows.stretches, windows.covered
    else:
        rows, held = encoded(split.source, table), split.held_numbers
        groups = np.zeros(len(rows), dtype=int)
        groups[held] = 1 + np.arange(len(held))
    factors = np.ones((len(held), len(table.columns)))
    for number, (column, values) in enumerate(zip(table.columns, table.split(rows), strict=True)):
        is_present = ~np.isnan(values[:, 0])
        values, own = values[is_present], groups[is_present]
        # A column's fills are the means of the rows that it was fitted on. A model may train further on others.
        if not len(values) or not np.allclose(values.mean(0), column.fills, rtol=0, atol=1e-6):
            continue
        found = np.ones(len(rows))
        if isinstance(column, Number):
            found[is_present] = _of_numbers(values[:, 0], own, is_bounded)
        else:
            found[is_present] = np.where(pd.Series(own).groupby(values.argmax(1)).transform("nunique") > 1, 1, np.nan)
        factors[:, number] = found[held]
    # Where most rows have a value of their own, as each of many machines may, too few would be left for a threshold.
    return np.nan_to_num(factors, nan=1) if np.isnan(factors).any(1).mean() > 0.5 else factors


def as_new(batches: list[RowErrors], table: Table, factors: Floats | None, units: list[float]) -> RowErrors:
    """All the errors, times their `scale_factors`. Divided by `units`, each is then in those of the other rows."""
    squares, rows = (np.concatenate([getattr(each, name) for each in batches]) for name in ("squares", "rows"))
    errors = replace(batches[0], squares=squares, rows=rows, labels=[x for each in batches for x in each.labels])
    factors = np.ones((len(rows), len(table.columns))) if factors is None else factors
    if units:
        groups = np.arange(len(rows)) if errors.stretches is None else errors.stretches
        parts = np.nan_to_num(by_column(table, squares)), by_column(table, ~np.isnan(rows)).clip(max=1)
        sums, counts = (_sum_of_others(each, groups) for each in parts)
        factors = factors * np.where(counts > 0, units / error_units(sums, counts), 1)
    return replace(errors, squares=squares * factors.repeat([len(column.fills) for column in table.columns], axis=1))


def _of_numbers(values: Floats, groups: Any, is_bounded: bool) -> Floats:
    counts, sums, squares = _sum_of_others(values[:, None] ** np.arange(3), groups).T
    low, high = -_most_of_others(-values, groups), _most_of_others(values, groups)
    if is_bounded:
        whole, others = np.ptp(values) ** 2, (high - low) ** 2
    else:
        whole, others = values.var(), squares / counts.clip(1) - (sums / counts.clip(1)) ** 2
    is_unseen = (counts >= FEWEST_TO_BE_CONSTANT) & (values != low)
    return np.where(high > low, whole / others.clip(1e-12), np.where(is_unseen, np.nan, 1))


def _sum_of_others(values: Floats, groups: Any) -> Floats:
    """For each row, the sum over the rows of all other groups."""
    own = np.stack([np.bincount(groups, column) for column in values.T], axis=1)
    others: Floats = (own.sum(0) - own).take(groups, axis=0)
    return others


def _most_of_others(values: Floats, groups: Any) -> Floats:
    is_with_most = groups == groups[values.argmax()]
    most: Floats = np.where(is_with_most, values.max(where=~is_with_most, initial=-np.inf), values.max())
    return most
