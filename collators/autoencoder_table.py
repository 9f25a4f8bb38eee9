"""How a table's columns become one vector for each row, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..errors import DataError
from .autoencoder_columns import Columns

Floats: TypeAlias = NDArray[np.float64]


def cell_text(cell: Any) -> str | None:
    """A category or label as text, so that `1`, `1.0`, `True` and `"1"` agree between files. None if it is missing."""
    cell = cell.item() if hasattr(cell, "item") else cell
    if pd.isna(cell):
        return None
    is_whole = isinstance(cell, bool) or (isinstance(cell, float) and cell.is_integer())
    return str(int(cell) if is_whole else cell).strip() or None


@dataclass(frozen=True)
class Number:
    """A numeric column, which the model sees as (value - offset) / scale.

    Attributes:
        fill: What the model sees in place of a missing value. None makes a missing value an error.
    """

    name: str
    offset: float
    scale: float
    fill: float | None

    @property
    def fills(self) -> Sequence[float]:
        return [self.fill or 0.0]

    def encode(self, cells: Any, rows: Columns) -> Floats:
        try:
            values = np.asarray(cells, dtype=np.float64).reshape(len(cells))
        except (TypeError, ValueError):
            values = np.array([self._number(cell, rows.row_name(position)) for position, cell in enumerate(cells)])
        if (faulty := np.flatnonzero(~np.isfinite(values) if self.fill is None else np.isinf(values))).size:
            found = "no value" if np.isnan(values[faulty[0]]) else "an infinite value"
            raise DataError(f"Column {self.name!r} has {found} in {rows.row_name(faulty[0])}. Fill it, or remove it.")
        return ((values - self.offset) / self.scale)[:, None]

    def decode(self, values: Floats) -> Any:
        return values[:, 0] * self.scale + self.offset

    def _number(self, cell: Any, row: str) -> float:
        try:
            return np.nan if cell_text(cell) is None else float(cell)
        except (TypeError, ValueError):
            raise DataError(f"Column {self.name!r} holds numbers, but {row} has {cell!r:.40}. Correct it.") from None


@dataclass(frozen=True)
class Category:
    """A column with one of a few values, which the model sees one-hot. A value that training lacked is all zeros.

    Attributes:
        fills: Each value's share of the training rows, which the model sees in place of a missing value.
    """

    name: str
    values: Sequence[str]
    fills: Sequence[float]

    def encode(self, cells: Any, rows: Columns) -> Floats:
        texts = np.array([cell_text(cell) for cell in cells], dtype=object)
        one_hot: Floats = (texts[:, None] == np.array(self.values, dtype=object)).astype(np.float64)
        one_hot[pd.isna(texts)] = np.nan
        return one_hot

    def decode(self, values: Floats) -> Any:
        return [self.values[index] for index in values.argmax(1)]


@dataclass(frozen=True)
class Table:
    """The feature columns of a table, in the order in which the model sees them."""

    columns: Sequence[Number | Category]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def fills(self) -> list[float]:
        """What stands for a missing value, in each entry of a row's vector."""
        return [fill for column in self.columns for fill in column.fills]

    @property
    def is_numeric(self) -> bool:
        return all(isinstance(column, Number) for column in self.columns)

    @property
    def is_scaled(self) -> bool:
        """False for a model that was trained on the numbers as they are."""
        return not all(isinstance(column, Number) and column.fill is None for column in self.columns)

    def encode(self, cells: Mapping[str, Any], rows: Columns) -> Floats:
        """A vector for each row, with NaN for what is missing. Columns are found by name."""
        if absent := [name for name in self.names if name not in cells]:
            others = [name for name in cells if name not in self.names]
            hint = f" They have {others} besides: rename those that are meant." if others else ""
            raise DataError(f"The rows lack the columns {absent}, which the model was trained on.{hint}")
        return np.concatenate([column.encode(cells[column.name], rows) for column in self.columns], axis=1)

    def named(self, vectors: Floats) -> dict[str, Floats]:
        """The cells of rows that have no column names."""
        if not self.is_numeric or vectors.shape[1:] != (len(self.columns),):
            raise DataError(
                f"The rows are arrays of shape {vectors.shape[1:]}, but the model was trained on the columns "
                f"{self.names}. Pass a table that has them."
            )
        return dict(zip(self.names, vectors.T, strict=True))

    def split(self, vectors: Floats) -> list[Floats]:
        """The entries that belong to each column."""
        return np.split(vectors, np.cumsum([len(column.fills) for column in self.columns])[:-1], axis=1)

    def decode(self, vectors: Floats) -> pd.DataFrame:
        """The model's outputs in the table's own units and categories."""
        parts = zip(self.columns, self.split(vectors), strict=True)
        return pd.DataFrame({column.name: column.decode(part) for column, part in parts})
