"""A pandas DataFrame as a data set. Indexing a frame gives a column, where every loader expects a row."""

import uuid
from typing import Any

import datasets
import pandas as pd
import pyarrow as pa

from ...errors import DataError


def as_rows(data: Any) -> Any:
    """A DataFrame as a `datasets.Dataset`, and likewise those in a dict. Anything else is returned as it is."""
    if isinstance(data, dict) and any(isinstance(each, pd.DataFrame) for each in data.values()):
        return {name: as_rows(each) for name, each in data.items()}
    if not isinstance(data, pd.DataFrame):
        return data
    # An index without a name only numbers the rows.
    named = [name for name in data.index.names if name is not None and name not in data.columns]
    frame = (data.reset_index(named) if named else data).rename(columns=str)
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise DataError(f"The DataFrame has two columns named {repeated!r}. Rename one.")
    columns, features = {}, {}
    for name, values in frame.items():
        columns[name], features[name] = _column(name, values)
    # Without a fingerprint, `datasets` would hash the whole table to make one.
    info = datasets.DatasetInfo(features=datasets.Features(features))
    return datasets.Dataset(pa.table(columns), info, fingerprint=uuid.uuid4().hex)


class RowsAttribute:
    """An attribute that holds a data set, and turns a DataFrame into one as it is assigned."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, data: Any) -> None:
        vars(instance)[self._name] = as_rows(data)


def _column(name: str, values: Any) -> tuple[Any, Any]:
    """The column as an Arrow array, and its feature."""
    try:
        if values.dtype == object:
            # Arrow alone takes neither images nor arrays with several axes.
            cells = [None if missing else cell for cell, missing in zip(values, values.isna(), strict=True)]
            encoded = datasets.Dataset.from_dict({name: cells})
            return encoded.data[name], encoded.features[name]
        array = pa.array(values)
        array = array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array
        return array, datasets.Features.from_arrow_schema(pa.schema({name: array.type}))[name]
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise DataError(f"Column {name!r} of the DataFrame can't be read: {error}. Give it one type.") from error
