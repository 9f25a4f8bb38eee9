"""Whatever a user passes as data, as something that a trainer takes."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import count, islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from ..core.loading.frames import as_rows
from ..errors import DataError, SettingError
from .files.columns import column_name
from .files.formats import format_of
from .names import suggestion
from .reading import read_dataset
from .settings import TaskSettings

INPUT_TYPES = (str, os.PathLike, list, tuple, np.ndarray, torch.Tensor, Image.Image, Dataset, datasets.Dataset)


class Stream(IterableDataset[Any]):
    """Any iterable as a data set. An iterator's rows are kept, so that inspecting the first ones doesn't lose them."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self.rows = rows
        self.seen: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.rows, Iterator):
            yield from self.rows
            return
        for position in count():
            if position == len(self.seen):
                self.seen += islice(self.rows, 1)
            if position == len(self.seen):
                return
            yield self.seen[position]


def as_dataset(source: Any, settings: TaskSettings, may_be_endless: bool = False, has_targets: bool = True) -> Any:
    source = read_dataset(source, **settings.read_options) if isinstance(source, str | os.PathLike) else as_rows(source)
    if isinstance(source, datasets.Dataset | datasets.IterableDataset):
        return _renamed(source, settings.columns, has_targets)
    if settings.columns and has_targets:
        raise SettingError("`columns` renames the columns of files and `datasets` objects. Rename other rows yourself.")
    if isinstance(source, Mapping):
        raise SettingError(f"The data set is a mapping with the keys {list(source)[:10]}. Pass one data set or path.")
    if isinstance(source, Dataset) or (isinstance(source, Sized) and hasattr(source, "__getitem__")):
        return source
    if isinstance(source, Iterable):
        return Stream(source) if may_be_endless else list(source)
    raise SettingError(f"The data set is {source!r:.60}, but must be a path, a data set or an iterable of rows.")


def _renamed(dataset: Any, columns: Mapping[str, str], needs_all: bool) -> Any:
    """`columns` maps the name that the task wants to the user's. Rows to predict may lack some."""
    present = dataset.column_names or list(columns.values())
    renames = {}
    for wanted, written in columns.items():
        own = written if written in present else column_name(str(written))
        if own not in present and needs_all:
            raise DataError(f"`columns` names {written!r}, which the data lacks. {suggestion(written, present)}")
        if own in present and own != wanted:
            renames[own] = wanted
    displaced = [name for name in renames.values() if name in present and name not in renames]
    return dataset.remove_columns(displaced).rename_columns(renames) if renames else dataset


def first_rows(dataset: Any, limit: int) -> list[Any]:
    if isinstance(dataset, IterableDataset | datasets.IterableDataset):
        return list(islice(dataset, limit))
    return [dataset[row] for row in range(min(limit, len(dataset)))]


def with_text_column(dataset: Any, wanted: str, alternatives: Iterable[str]) -> Any:
    """`dataset` with its only column of text named `wanted`, unless it has that or one of `alternatives`."""
    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return dataset
    if {wanted, *alternatives} & set(dataset.column_names):
        return dataset
    texts = [
        name
        for name, feature in dataset.features.items()
        if "string" in str(getattr(feature, "dtype", "")) and name not in ("id", "label", "labels", "completion")
    ]
    if len(texts) != 1:
        raise missing_column(wanted, dataset.column_names)
    return dataset.rename_column(texts[0], wanted)


def missing_column(wanted: str, present: Iterable[str]) -> DataError:
    return DataError(
        f"The data has no column {wanted!r}, only {list(present)}. Rename one: `columns: {{{wanted}: ...}}`."
    )


def names_a_file(value: object) -> bool:
    """Whether an input to a text task is a path. One word that ends like a data file is, even if it is missing."""
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    if "://" in value or format_of(Path(value)) in (None, "image"):
        return False
    return os.path.isfile(value) or len(value.split()) == 1
