"""What evaluation gathers from a model's output: one prediction a row."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor


def per_row(outputs: Any, rows: int, ignore_keys: Collection[str] = ()) -> Any:
    """The parts of `outputs` that have a row for each example: one tensor, a tuple of them, or None.

    Losses, other scalars and caches have no rows to put in order, and would break the gathering.
    """
    if isinstance(outputs, Tensor):
        return outputs if outputs.ndim and len(outputs) == rows else None
    if isinstance(outputs, Mapping):
        outputs = [value for key, value in outputs.items() if key != "loss" and key not in ignore_keys]
    if not isinstance(outputs, tuple | list):
        return None
    parts = tuple(part for value in outputs if (part := per_row(value, rows)) is not None)
    return parts[0] if len(parts) == 1 else parts or None


def refill(parts: Any, rows: int) -> Any:
    """Repeat the last row up to `rows`. Gathering needs the same shape on every process, and drops the surplus."""
    if isinstance(parts, tuple):
        return tuple(refill(part, rows) for part in parts)
    if not isinstance(parts, Tensor):
        return parts
    if len(parts) < rows:
        parts = torch.cat([parts, parts[-1:].expand(rows - len(parts), *parts.shape[1:])])
    return parts.detach()
