"""Choosing a table's feature columns, and fitting their encoding to its training rows."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import datasets
import numpy as np
import pandas as pd

from ...collators.autoencoder_columns import NEVER_INPUTS, Columns, is_data
from ...collators.autoencoder_table import Category, Floats, Number, Table, cell_text
from ...collators.images import is_image_path
from ...errors import DataError, SettingError
from ..loading.frames import RowsAttribute, as_rows
from .rows import is_plain_table

logger = logging.getLogger(__name__)

LABEL_COLUMNS = ("label", "labels", "target")
MOST_CATEGORIES = 50
FEWEST_TO_BE_CONSTANT = 20
PLACE = "trainersmith.place"
"""The column that holds a row's place in its time series."""

_ROWS_OF_A_STREAM = 10_000
_SINGLE = datasets.Value | datasets.ClassLabel | datasets.Json
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?id)|.*[a-z]I[dD]")
_PLAIN_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_CODE = r"0\d+|\d{19,}|\d+[eE]\d+"
_WRITTEN_NUMBER = r"[-+−(]?[$€£¥]?\d+(?:[.,\s]\d{3})*(?:[.,]\d+)?(?:[eE][-+]?\d+)?\s?[$€£¥%)]?"
# `read_dataset` calls a column without a name `column_1`.
_PANDAS_INDEXES = ("Unnamed: 0", "__index_level_0__", "column_1")
_FROM_INDEX = "trainersmith.index"


def with_marked_index(data: Any) -> Any:
    """`as_rows`, with a mark on the columns that were a DataFrame's index. They stay, as a setting may name one."""
    if isinstance(data, dict) and any(isinstance(each, pd.DataFrame) for each in data.values()):
        return {name: with_marked_index(each) for name, each in data.items()}
    rows = as_rows(data)
    for name in data.index.names if isinstance(data, pd.DataFrame) else ():
        if name is not None and name not in data.columns:
            # A feature's id goes with it through any choice of rows or columns.
            rows.info.features[str(name)].id = _FROM_INDEX
    return rows


class MarkedRowsAttribute(RowsAttribute):
    """An attribute that holds a data set, and remembers which of its columns were a DataFrame's index."""

    def __set__(self, instance: object, data: Any) -> None:
        super().__set__(instance, with_marked_index(data))


def is_table(data: Any, settings: Any) -> bool:
    """Whether each row is named single values. Only data that can be read without side effects is looked at."""
    # With windows, the type says how the model takes them.
    is_other_type = settings.input_type not in (None, "features") and not settings.window
    if settings.input_column or settings.target_column or is_other_type:
        return False
    if is_plain_table(data):
        scalars = all(isinstance(each, _SINGLE) for each in data.features.values())
        # Values of mixed types are never the input.
        mixed = [name for name, each in data.features.items() if isinstance(each, datasets.Json)]
        first = data[0] | dict.fromkeys(mixed) if scalars and len(data) else None
    elif isinstance(data, list | tuple):
        first = data[0] if data else None
    else:
        return bool(settings.feature_columns) and data is not None and not hasattr(data, "shape")
    holds_input = isinstance(first, Mapping) and any(is_data(cell) or is_image_path(cell) for cell in first.values())
    return isinstance(first, Mapping) and (not holds_input or bool(settings.feature_columns))


def fit_table(
    data: Any, settings: Any, bounds: tuple[float, float] | None = None, conditions: Collection[str] = ()
) -> tuple[Table, dict[str, str]]:
    """The encoding of a table's features, and why each other column is left out.

    Args:
        data: The training rows.
        settings: The trainer's settings.
        bounds: The range of the model's output. Numbers are scaled to it, and without one they are standardised.
        conditions: The columns that `forward` takes beside the input.
    """
    frame, features = _frame(data), data.features if is_plain_table(data) else {}
    index = [name for name, each in features.items() if getattr(each, "id", None) == _FROM_INDEX]
    left_out = _set_aside(frame, settings, {*NEVER_INPUTS, "sample_weight"}, conditions, index)
    columns: list[Number | Category] = []
    for name in settings.feature_columns or [name for name in frame if name not in left_out]:
        is_class = isinstance((getattr(data, "features", None) or {}).get(name), datasets.ClassLabel)
        fitted = _fit_column(name, frame[name], is_class, bounds, is_chosen=bool(settings.feature_columns))
        if not isinstance(fitted, str):
            columns.append(fitted)
        elif settings.feature_columns:
            raise DataError(f"`feature_columns` names {name!r}, which can't be a feature: {fitted}.")
        else:
            left_out[name] = fitted
    return _table_of(columns, left_out), left_out


def encoded(data: Any, table: Table) -> Floats:
    """The vectors of all rows, with NaN for what is missing."""
    frame = _frame(data)
    cells = {name: each.to_numpy(object if each.dtype.kind not in "biuf" else None) for name, each in frame.items()}
    return table.encode(cells, Columns({}, range(len(frame))))


def constant_columns(data: Any, table: Table) -> list[str]:
    """The numeric columns that have one value in all the training rows, of which there are enough to tell."""
    frame, names = _frame(data), [column.name for column in table.columns if isinstance(column, Number)]
    return [name for name in names if frame[name].nunique() == 1 and frame[name].count() >= FEWEST_TO_BE_CONSTANT]


def unscaled_table(data: Any, settings: Any, width: int | None, sort: bool) -> tuple[Table, dict[str, str]]:
    """The numeric columns as they are, for a model that was trained without an encoding. It takes `width` of them."""
    frame = _frame(data)
    left_out = _set_aside(frame, settings, {"label", "labels", "sample_weight"}, (), ())
    left_out |= {name: "it isn't numeric" for name in frame if name not in left_out and not _is_numeric(frame[name])}
    names = [name for name in frame if name not in left_out]
    # A model that is one wider was trained with pandas' index among its features.
    if width == len(names) + 1 and (index := _pandas_index(frame)):
        del left_out[index]
        names.insert(0, index)
    names = settings.feature_columns or (sorted(names, key=natural_order) if sort else names)
    return _table_of([Number(name, 0.0, 1.0, None) for name in names], left_out), left_out


def log_columns(table: Table, left_out: Mapping[str, str]) -> None:
    """Say which columns the model sees. This is a warning, because a wrong choice gives a wrong answer silently."""
    numbers = [column.name for column in table.columns if isinstance(column, Number)]
    kinds = {"scaled" if table.is_scaled else "unscaled and in this order, as no scaling was saved with it": numbers}
    kinds["one-hot"] = [name for name in table.names if name not in numbers]
    used = " and ".join(f"{names} ({kind})" for kind, names in kinds.items() if names)
    reasons = "".join(f" {name!r} is left out: {reason}." for name, reason in left_out.items())
    logger.warning(f"The model gets {len(table.fills)} values for each row, from the columns {used}.{reasons}")


def natural_order(name: str) -> list[Any]:
    """A key that sorts `x2` before `x10`."""
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"([0-9]+)", name))]


def id_column_of(data: Any, chosen: str | None) -> str | None:
    """The `chosen` column, or else the first that is named like an id and differs in every row."""
    if chosen is not None or not is_plain_table(data):
        return chosen
    scalars = (name for name, feature in data.features.items() if isinstance(feature, datasets.Value))
    named = sorted((name for name in scalars if _IDENTIFIER.fullmatch(name)), key=lambda name: name != "id")
    return next((name for name in named if _is_identifier(name, _frame(data.select_columns(name))[name])), None)


def _frame(data: Any) -> pd.DataFrame:
    if is_plain_table(data):
        return data.with_format("pandas", data.format["columns"])[:].drop(columns=PLACE, errors="ignore")
    is_stream = not hasattr(data, "__len__") or not hasattr(data, "__getitem__")
    rows = itertools.islice(data, _ROWS_OF_A_STREAM) if is_stream else (data[row] for row in range(len(data)))
    return pd.DataFrame(
        [{name: cell.item() if getattr(cell, "ndim", 1) == 0 else cell for name, cell in row.items()} for row in rows]
    )


def _set_aside(
    frame: pd.DataFrame, settings: Any, reserved: set[str], conditions: Collection[str], index: Collection[str]
) -> dict[str, str]:
    """The columns that their names or the settings rule out, each with the reason."""
    chosen, ignored = settings.feature_columns or [], settings.ignore_columns or []
    named = {"feature_columns": chosen, "ignore_columns": ignored, "id_column": [settings.id_column]}
    named |= {"time_column": [settings.time_column], "series_column": [settings.series_column]}
    for setting, names in named.items():
        if absent := [name for name in names if name is not None and name not in frame]:
            raise SettingError(f"`{setting}` names {absent}, but the table's columns are {list(frame)}.")
    if twice := [name for name, count in Counter([*chosen, *ignored]).items() if count > 1]:
        raise SettingError(f"`feature_columns` and `ignore_columns` name {twice} more than once between them.")
    if chosen:
        return {name: "it isn't in `feature_columns`" for name in frame if name not in chosen}
    reasons = {
        "it is in `ignore_columns`": ignored,
        "it places the row in a series": [settings.time_column, settings.series_column],
        "it identifies the row": [settings.id_column, "id"],
        "it is pandas' row index": [_pandas_index(frame), *index],
        "it holds labels, weights or a mask": [*reserved, *(settings.label_names or ())],
        "`forward` takes it as an argument": conditions,
    }
    return {name: reason for reason, names in reversed(reasons.items()) for name in frame if name in names}


def _fit_column(
    name: str, cells: Any, is_class: bool, bounds: tuple[float, float] | None, is_chosen: bool
) -> Number | Category | str:
    """The column's encoding, or the reason why it has none."""
    if cells.isna().all():
        return "it has no values"
    if not is_chosen and _is_identifier(name, cells):
        return "it identifies the row"
    if _is_numeric(cells) and not is_class:
        return _fit_number(name, cells.to_numpy(np.float64, na_value=np.nan)[:, None], bounds)
    if (kind := pd.api.types.infer_dtype(cells)) not in ("string", "mixed", "mixed-integer") and not is_class:
        return f"its values are of the kind {kind!r}, and neither numbers nor categories"
    if kind != "string" and not all(map(pd.api.types.is_scalar, cells)):
        return "it holds lists or objects"
    texts = cells.map(cell_text).dropna().astype(str)
    shares = texts.value_counts(normalize=True).sort_index()
    are_few = len(shares) <= min(MOST_CATEGORIES, max(2, len(texts) // 2))
    if not is_class and _holds_numbers(name, texts, are_few) and not (is_chosen and kind == "string"):
        return _fit_number(name, texts.astype(np.float64).to_numpy()[:, None], bounds)
    if len(shares) and (is_chosen or are_few):
        return Category(name, shares.index.tolist(), shares.tolist())
    return f"it is text with {len(shares)} different values. Name it in `feature_columns` if they are categories"


def _holds_numbers(name: str, texts: Any, are_few: bool) -> bool:
    """Whether a column of text is measurements. One that is, but for a few cells, must not be left out for them."""
    is_plain, is_code = texts.str.fullmatch(_PLAIN_NUMBER), texts.str.fullmatch(_CODE)
    if (is_plain | is_code).all():
        return not are_few and not is_code.any()
    others = texts[~is_plain & ~is_code]
    # A few values such as 2, 4 and `more` are categories, but `?` is no value.
    are_categories = are_few and texts.nunique() <= 10 and others.str.contains(r"\w").all()
    if texts.str.fullmatch(_WRITTEN_NUMBER).mean() > 0.5 and not are_categories:
        raise DataError(
            f"Column {name!r} holds numbers, but row {others.index[0]} of those that train the model has "
            f"{others.iloc[0]!r:.40}. Write a plain number there, or empty the cell if its value is missing. If the "
            "column holds no measurements, name it in `ignore_columns`."
        )
    return False


def _fit_number(name: str, values: Any, bounds: tuple[float, float] | None) -> Number:
    from sklearn.preprocessing import MinMaxScaler, StandardScaler

    if np.isinf(values).any():
        raise DataError(f"Column {name!r} has an infinite value in row {np.isinf(values).argmax()}. Remove it.")
    if bounds is None:
        standard = StandardScaler().fit(values)
        return Number(name, float(standard.mean_[0]), float(standard.scale_[0]), 0.0)
    bounded = MinMaxScaler(bounds).fit(values)
    scale, offset = float(1 / bounded.scale_[0]), float(-bounded.min_[0] / bounded.scale_[0])
    return Number(name, offset, scale, float((np.nanmean(values) - offset) / scale))


def _table_of(columns: list[Any], left_out: Mapping[str, str]) -> Table:
    if not columns:
        reasons = "".join(f" {name!r}: {reason}." for name, reason in left_out.items())
        raise DataError(f"No column of the table can be a feature.{reasons} Name some in `feature_columns`.")
    return Table(columns)


def _is_numeric(cells: Any) -> bool:
    return pd.api.types.infer_dtype(cells) in ("floating", "integer", "boolean", "decimal", "mixed-integer-float")


def _is_identifier(name: str, cells: Any) -> bool:
    return name == "id" or bool(_IDENTIFIER.fullmatch(name) and cells.dtype.kind != "f" and cells.is_unique)


def _pandas_index(frame: pd.DataFrame) -> str | None:
    # Beside a `column_2`, `column_1` is the first of a table without a header.
    names = (name for name in _PANDAS_INDEXES if name in frame and (name != "column_1" or "column_2" not in frame))
    return next((name for name in names if frame[name].dtype == np.int64), None)
