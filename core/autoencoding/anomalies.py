"""From each row's score to a flag, and to figures where the rows have labels."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import datasets
import numpy as np
import pandas as pd
from torch.utils.data import Subset

from ...collators.autoencoder_table import Floats, Table, cell_text
from ...collators.images import is_image_path
from ...errors import SettingError
from ...losses.base import Batch
from .rows import is_indexable, is_plain_table
from .tables import LABEL_COLUMNS, id_column_of

logger = logging.getLogger(__name__)

MOST_HELD_OUT = 10_000
KEPT_LABELS = "trainersmith.labels"

_TABLE_RATE = 0.01
_FEWEST_TO_SPLIT = 50


@dataclass
class Scores:
    """Rows' anomaly scores, with their labels and, for a table, the squared error of each entry."""

    values: list[float] = field(default_factory=list)
    labels: list[str | None] = field(default_factory=list)
    errors: list[Floats] = field(default_factory=list)

    def add(self, other: "Scores") -> None:
        self.values += other.values
        self.labels += other.labels
        self.errors += other.errors


def false_alarm_rate(settings: Any, table: Table | None) -> float:
    """The share of normal rows to flag. Unless it is set, only a table gets a threshold."""
    rate = settings.false_alarm_rate
    if rate is not None and not 0 <= rate < 1:
        raise SettingError(f"false_alarm_rate is {rate}, but must be a share from 0 up to 1, such as 0.01.")
    return float((_TABLE_RATE if table and table.is_scaled else 0) if rate is None else rate)


def hold_out(rows: Any, seed: int) -> tuple[Any, Any]:
    """The rows to train on, and a random tenth to fit the threshold on. That is None if there are too few."""
    if not is_indexable(rows) or len(rows) < _FEWEST_TO_SPLIT:
        return rows, None
    order = np.random.RandomState(seed % 2**32).permutation(len(rows))
    held, kept = np.split(order, [min(len(rows) // 10, MOST_HELD_OUT)])
    return some_rows(rows, np.sort(kept)), some_rows(rows, np.sort(held))


def some_rows(rows: Any, numbers: Any) -> Any:
    return rows.select(numbers) if isinstance(rows, datasets.Dataset) else Subset(rows, numbers.tolist())


def labels_of(batch: Batch, label_names: Sequence[str] | None) -> list[str | None] | None:
    """Each row's label as text, if the batch has one value for each row that is a label."""
    for name in [KEPT_LABELS, *(label_names or ()), *LABEL_COLUMNS]:
        values = batch.get(name)
        if isinstance(values, list) or getattr(values, "ndim", None) == 1:
            return [cell_text(value) for value in (values if isinstance(values, list) else batch[name].tolist())]
    return None


def with_labels(narrow: Batch, whole: Batch, label_names: Sequence[str] | None) -> Batch:
    """`narrow` with the labels that only `whole` has, under a name that the evaluation takes off again."""
    labels = labels_of(whole, label_names) if labels_of(narrow, label_names) is None else None
    return narrow if labels is None else {**narrow, KEPT_LABELS: labels}


def fit_threshold(scores: Scores, rate: float, normal_label: str | None) -> float | None:
    """The score that at most `rate` of new normal rows exceed, by split conformal prediction."""
    values, truth = np.array(scores.values), _truth(scores.labels, normal_label)
    values = np.sort(values[np.isfinite(values) & (truth != 1)])
    if not len(values):
        return None
    # With too few rows for this rate, the highest score is the best that can be done.
    return float(values[min(math.ceil((len(values) + 1) * (1 - rate) - 1e-9), len(values)) - 1])


def ranking_figures(scores: Scores, normal_label: str | None) -> dict[str, float]:
    """ROC AUC and average precision, or nothing if the labels don't tell anomalies from normal rows."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    values, truth = np.array(scores.values), _truth(scores.labels, normal_label)
    known = np.isfinite(values) & (truth >= 0)
    if len(set(truth[known])) == 2:
        pair = truth[known], values[known]
        return {"roc_auc": float(roc_auc_score(*pair)), "average_precision": float(average_precision_score(*pair))}
    if len(found := sorted({label for label in scores.labels if label is not None})) > 1:
        logger.warning(f"There is no ROC AUC. Set `normal_label` to the one of {found[:10]} that normal rows have.")
    return {}


def report(scores: Scores, threshold: float | None, table: Table | None, ids: Sequence[Any] | None) -> pd.DataFrame:
    """A line for each row: its score, its flag, and each column's share of the score."""
    values = np.array(scores.values)
    columns: dict[str, Any] = {"score": values}
    if threshold is not None:
        columns["is_anomaly"] = values > threshold
    if table is not None:
        parts = np.stack([part.sum(1) for part in table.split(np.concatenate(scores.errors))], axis=1)
        shares = parts / parts.sum(1, keepdims=True).clip(np.finfo(float).tiny)
        columns |= {f"{name}_share": share for name, share in zip(table.names, shares.T, strict=True)}
    return pd.DataFrame(columns, index=None if ids is None else pd.Index(ids, name="id", dtype=object))


def row_ids(data: Any, id_column: str | None) -> list[Any] | None:
    """What each row is known by: its id, or the file that its image came from."""
    if is_plain_table(data):
        name = id_column if id_column in data.column_names else id_column_of(data, None)
        if name is not None:
            return list(data.with_format(None)[name][:])
        images = [name for name, feature in data.features.items() if isinstance(feature, datasets.Image)]
        ids = data.with_format("arrow")[images[0]][:].combine_chunks().field("path").to_pylist() if images else []
    else:
        ids = [_id_of(row, id_column or "id") for row in data] if isinstance(data, list | tuple) else []
    return ids if any(each is not None for each in ids) else None


def _id_of(row: Any, column: str) -> Any:
    return row.get(column) if isinstance(row, Mapping) else os.fspath(row) if is_image_path(row) else None


def _truth(labels: Sequence[str | None], normal_label: str | None) -> Any:
    """1 for an anomaly, 0 for a normal row, and -1 where that is unknown."""
    if normal_label is None and not set(labels) <= {"0", "1", None}:
        return np.full(len(labels), -1)
    normal = cell_text(0 if normal_label is None else normal_label)
    if normal not in labels:
        normal = {"false": "0", "true": "1"}.get(str(normal).lower(), normal)
    return np.array([-1 if label is None else int(label != normal) for label in labels])
