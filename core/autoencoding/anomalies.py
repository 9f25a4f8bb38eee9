"""From each row's score to a flag, and to figures where the rows have labels."""

import logging
import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import datasets
import numpy as np
import pandas as pd

from ...collators.autoencoder_table import Floats, Table, cell_text
from ...collators.images import is_image_path
from ...errors import SettingError
from ...losses.base import Batch
from .rows import is_plain_table
from .tables import LABEL_COLUMNS, id_column_of

logger = logging.getLogger(__name__)

KEPT_LABELS = "trainersmith.labels"
NORMAL_WORDS = frozenset({"normal", "normal.", "ok", "good", "benign", "healthy", "inlier"})

_TABLE_RATE = 0.01


class Labels(NamedTuple):
    """What the data calls a row, and whether the threshold calls it an anomaly. Either may be unknown."""

    given: str | None
    is_flagged: bool | None = None


@dataclass
class Scores:
    """Rows' anomaly scores, with their labels. A row that can't be scored has NaN.

    Attributes:
        shares: For a table, each column's share of the score, a batch at a time.
        unseen: For a table, the columns in which each row has a value that training never had.
    """

    values: list[float] = field(default_factory=list)
    labels: list[Labels] = field(default_factory=list)
    shares: list[Floats] = field(default_factory=list)
    unseen: list[list[str]] = field(default_factory=list)

    def add(self, other: "Scores") -> None:
        self.values += other.values
        self.labels += other.labels
        self.shares += other.shares
        self.unseen += other.unseen

    def flags(self, threshold: float) -> Any:
        """Only a row with a score, and nothing new in it, can be normal."""
        return ~(np.array(self.values) <= threshold) | self.has_unseen

    @property
    def has_unseen(self) -> Any:
        return np.array([bool(names) for names in self.unseen] or [False] * len(self.values), dtype=bool)


def false_alarm_rate(settings: Any, table: Table | None) -> float:
    """The share of normal rows to flag. Unless it is set, only a table gets a threshold."""
    rate = settings.false_alarm_rate
    if rate is not None and not 0 <= rate < 1:
        raise SettingError(f"false_alarm_rate is {rate}, but must be a share from 0 up to 1, such as 0.01.")
    return float((_TABLE_RATE if table and table.is_scaled else 0) if rate is None else rate)


def labels_of(batch: Batch, label_names: Sequence[str] | None) -> list[str | None] | None:
    """Each row's label as text, if the batch has one value for each row that is a label."""
    for name in [KEPT_LABELS, *(label_names or ()), *LABEL_COLUMNS]:
        values = batch.get(name)
        if isinstance(values, list) or getattr(values, "ndim", None) == 1:
            return [cell_text(value) for value in (values if isinstance(values, list) else batch[name].tolist())]
    return None


def labels_in_table(rows: datasets.Dataset, label_names: Sequence[str] | None) -> list[str | None] | None:
    """The same for a whole table."""
    names = [name for name in (*(label_names or ()), *LABEL_COLUMNS) if name in rows.column_names]
    return labels_of(rows.with_format(None, names[:1])[:], label_names) if names else None


def with_labels(narrow: Batch, whole: Batch, label_names: Sequence[str] | None) -> Batch:
    """`narrow` with the labels that only `whole` has, under a name that the evaluation takes off again."""
    labels = labels_of(whole, label_names) if labels_of(narrow, label_names) is None else None
    return narrow if labels is None else {**narrow, KEPT_LABELS: labels}


def label_text(cell: Any) -> str | None:
    """A label in one spelling, so that `Normal` is `normal`, and `False` is `0` as a word and as a boolean."""
    text = cell_text(cell)
    return text and {"false": "0", "true": "1"}.get(text.lower(), text.lower())


def evident_normal_label(labels: Collection[str]) -> str | None:
    """The label of normal rows, where the labels leave no doubt: 0 beside 1, or a word such as `normal`."""
    words = ["0"] if set(labels) <= {"0", "1"} else [label for label in labels if label in NORMAL_WORDS]
    return words[0] if len(words) == 1 else None


def threshold_for(normal_scores: Sequence[float], rate: float) -> float:
    """The score that at most `rate` of new normal rows exceed, by split conformal prediction."""
    count = len(normal_scores)
    # With too few rows for this rate, the highest score is the best that can be done.
    return sorted(normal_scores)[min(math.ceil((count + 1) * (1 - rate) - 1e-9), count) - 1]


def ranking_figures(scores: Scores, normal_label: str | None) -> dict[str, float]:
    """ROC AUC and average precision, and precision and recall at the threshold, as far as the labels allow."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    known = [number for number, labels in enumerate(scores.labels) if labels.given is not None]
    labels, flags = [str(label_text(scores.labels[n].given)) for n in known], [scores.labels[n][1] for n in known]
    normal = label_text(normal_label) or evident_normal_label(set(labels))
    if len(found := sorted(set(labels))) > 1 and normal not in found:
        logger.warning(f"There is no ROC AUC. Set `normal_label` to the one of {found[:10]} that normal rows have.")
        return {}
    truth, figures = np.array([normal not in (None, label) for label in labels], dtype=bool), {}
    if len(found) > 1:
        # A row that can't be scored is flagged, so it ranks first.
        ranks = np.unique(np.array(scores.values)[known], return_inverse=True)[1]
        figures = {"roc_auc": roc_auc_score(truth, ranks), "average_precision": average_precision_score(truth, ranks)}
    if truth.any() and None not in flags:
        hits = (truth & np.array(flags)).sum()
        figures |= {"precision": hits / max(flags.count(True), 1), "recall": hits / truth.sum()}
    return {name: float(value) for name, value in figures.items()}


def report(scores: Scores, threshold: float | None, table: Table | None, index: Any) -> pd.DataFrame:
    """A line for each row: its score, its flag with the reason, and each column's share of the score."""
    columns: dict[str, Any] = {"score": np.array(scores.values)}
    if threshold is not None:
        columns["is_anomaly"] = scores.flags(threshold)
    if table is not None and scores.shares:
        shares, names = np.concatenate(scores.shares), table.names
        rows = zip(scores.values, scores.unseen, shares.argmax(1), strict=True)
        columns["reason"] = [_reason(score, unseen, names[largest], threshold) for score, unseen, largest in rows]
        columns |= {f"{name}_share": share for name, share in zip(names, shares.T, strict=True)}
    return pd.DataFrame(columns, index=index)


def _reason(score: float, unseen: list[str], largest: str, threshold: float | None) -> str:
    if unseen:
        return f"a value that training never had in {', '.join(unseen)}"
    if math.isnan(score):
        return "no measurement to score"
    return f"a high score, mostly from {largest}" if threshold is not None and score > threshold else ""


def row_index(data: Any, rows: Any, id_column: str | None) -> Any:
    """The ids of the `rows` that were made from `data`, or else its own index."""
    if (ids := row_ids(rows, id_column)) is not None:
        return pd.Index(ids, name="id", dtype=object)
    return data.index if isinstance(data, pd.DataFrame) else None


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
