"""What evaluation gathers from a model's output and a batch: one prediction and one label a row."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...collators.columns import collate_column
from ...losses.base import Batch


def as_predictions(outputs: Any, ignore_keys: Collection[str] = ()) -> Any:
    """What `Trainer` makes of a model's output: all but the loss, in its order. That is one part, a tuple, or None.

    What holds no tensor, such as a cache or a string, can't be gathered and is left out.
    """
    if isinstance(outputs, Mapping):
        outputs = [value for key, value in outputs.items() if key != "loss" and key not in ignore_keys]
    elif isinstance(outputs, tuple | list) and outputs and isinstance(outputs[0], Tensor) and not outputs[0].ndim:
        outputs = outputs[1:]
    elif isinstance(outputs, Tensor) and not outputs.ndim:
        return None
    return _one_or_tuple(_with_rows(outputs, None))


def per_row(outputs: Any, rows: int, ignore_keys: Collection[str] = ()) -> Any:
    """The parts of `outputs` that have a row for each example: the one part, a tuple of them, or None."""
    if isinstance(outputs, Mapping):
        outputs = [value for key, value in outputs.items() if key != "loss" and key not in ignore_keys]
    return _one_or_tuple(_with_rows(outputs, rows))


def _one_or_tuple(parts: Any) -> Any:
    if not isinstance(parts, tuple | list):
        return parts
    return parts[0] if len(parts) == 1 else tuple(parts)


def labels_in(batch: Batch, names: Sequence[str]) -> Any:
    """The columns `names` as `Trainer` gives them to `compute_metrics`, or None if one can't be gathered."""
    columns = [batch.get(name) for name in names]
    labels = [collate_column(n, c) if isinstance(c, list) else c for n, c in zip(names, columns, strict=True)]
    if not labels or not all(map(_holds_only_tensors, labels)):
        return None
    return labels[0] if len(labels) == 1 else tuple(labels)


def refill(parts: Any, rows: int, missing: int) -> Any:
    """Repeat the last of `rows` rows. Gathering needs the same shape on every process, and drops the surplus."""
    if isinstance(parts, Tensor):
        repeats = parts[-1:].expand(missing, *parts.shape[1:]) if missing and parts.shape[:1] == (rows,) else None
        return (parts if repeats is None else torch.cat([parts, repeats])).detach()
    if isinstance(parts, Mapping):
        return {key: refill(part, rows, missing) for key, part in parts.items()}
    if isinstance(parts, list) and len(parts) == rows and all(isinstance(part, Mapping) for part in parts):
        return [*parts, *parts[-1:] * missing]  # Object detection has a dict of labels for each row.
    if isinstance(parts, tuple | list):
        refilled = [refill(part, rows, missing) for part in parts]
        return refilled if isinstance(parts, list) else tuple(refilled)
    return parts


def _with_rows(value: Any, rows: int | None) -> Any:
    """The tensors in `value` that have this many rows, or with None all of them."""
    if isinstance(value, Tensor):
        return value if rows is None or (value.ndim and len(value) == rows) else None
    if isinstance(value, Mapping):
        return {key: part for key in value if (part := _with_rows(value[key], rows)) is not None} or None
    if isinstance(value, tuple | list):
        parts = [part for each in value if (part := _with_rows(each, rows)) is not None]
        return (parts if isinstance(value, list) else tuple(parts)) or None
    return None


def _holds_only_tensors(value: Any) -> bool:
    if isinstance(value, Mapping | tuple | list):
        return bool(value) and all(map(_holds_only_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor)
