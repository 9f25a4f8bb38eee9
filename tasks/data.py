"""Whatever a user passes as data, as something that a trainer takes."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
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
from .files.options import ReadOptions
from .names import suggestion
from .reading import is_saved_dataset, read_file
from .saved_task import DataForm
from .settings import TaskSettings

_INPUT_TYPES = (str, os.PathLike, list, tuple, np.ndarray, torch.Tensor, Image.Image, Dataset, datasets.Dataset)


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


def checked_input(input_data: Any) -> Any:
    if not isinstance(input_data := as_rows(input_data), _INPUT_TYPES):
        kind = type(input_data).__name__
        raise TypeError(f"input_data is a {kind}, but must be a string, list, array, tensor, image or path.")
    if isinstance(input_data, list | tuple) and not input_data:
        raise DataError("input_data is empty.")
    return input_data


def read_like(path: str | os.PathLike[str], given: Mapping[str, Any], form: DataForm) -> tuple[Any, dict[str, str]]:
    """The file, read as a run read its own unless `given` says otherwise, and how its columns were read."""
    earlier, is_alike = form.read_options, ending_of(path) == form.ending
    values = {name: value for name, value in earlier.items() if is_alike or name in ("decimal", "column_types")}
    types = {**values.get("column_types", {}), **ReadOptions(**given).column_types}
    # The file may lack a column whose type the run was given, such as its labels.
    readings = dict.fromkeys(earlier.get("column_types", ()), "") | form.readings
    return read_file(path, ReadOptions(**{**values, **given, "column_types": types, "readings": readings}))


def ending_of(path: str | os.PathLike[str]) -> str:
    return format_of(Path(path)) or Path(path).suffix.lower()


def text_columns(dataset: Any) -> list[str]:
    features = dataset.features if isinstance(dataset, datasets.Dataset) else {}
    return [name for name, feature in features.items() if "string" in str(getattr(feature, "dtype", ""))]


def as_dataset(
    source: Any, settings: TaskSettings, form: DataForm, may_be_endless: bool = False, has_targets: bool = True
) -> Any:
    """`source`, which is no path, under the names that the task wants."""
    source = as_rows(source)
    if isinstance(source, datasets.Dataset | datasets.IterableDataset):
        return _renamed(source, form.columns | settings.columns, settings.columns if has_targets else ())
    if settings.columns and has_targets:
        raise SettingError("`columns` renames the columns of files and `datasets` objects. Rename other rows yourself.")
    if isinstance(source, Mapping):
        raise SettingError(f"The data set is a mapping with the keys {list(source)[:10]}. Pass one data set or path.")
    if isinstance(source, Dataset) or (isinstance(source, Sized) and hasattr(source, "__getitem__")):
        return source
    if isinstance(source, Iterable):
        return Stream(source) if may_be_endless else list(source)
    raise SettingError(f"The data set is {source!r:.60}, but must be a path, a data set or an iterable of rows.")


def _renamed(dataset: Any, columns: Mapping[str, str], needed: Collection[str]) -> Any:
    """`columns` maps the name that the task wants to the user's. The rows may lack those that aren't `needed`."""
    present = dataset.column_names or list(columns.values())
    renames = {}
    for wanted, written in columns.items():
        own = written if written in present else column_name(str(written))
        if own not in present and wanted in needed:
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
    texts = [name for name in text_columns(dataset) if name not in ("id", "label", "labels", "completion")]
    if len(texts) != 1:
        raise missing_column(wanted, dataset.column_names)
    return dataset.rename_column(texts[0], wanted)


def missing_column(wanted: str, present: Iterable[str]) -> DataError:
    return DataError(
        f"The data has no column {wanted!r}, only {list(present)}. Rename one: `columns: {{{wanted}: ...}}`."
    )


def names_a_file(value: object) -> bool:
    """Whether an input to a text task is a path: a file's, a saved data set's, or one word that ends like data."""
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    path = Path(os.path.expanduser(value) if "\0" not in value else "")
    # A word may well be the name of a folder by chance.
    if os.path.isfile(path) or is_saved_dataset(path) or (os.path.isdir(path) and len(value) > 2 and os.sep in value):
        return True
    return "://" not in value and format_of(path) not in (None, "image") and len(value.split()) == 1
