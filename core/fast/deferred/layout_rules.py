"""Operations that only move positions about: views, slices and transposes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...devices import on_host
from .loss_rules import picked
from .per_token import PerToken, combined


def reshape(func: Callable[..., Tensor], x: PerToken, *args: Any, **kwargs: Any) -> PerToken | None:
    result = func(torch.empty(x.shape, device="meta"), *args, **kwargs)
    if any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
        return None
    if x.axis is None:
        return x.moved(lambda index: index.reshape(result.shape))
    if x.axis == -1 and result.shape[-1] == x.width:
        return x.moved(lambda index: index.reshape(result.shape[:-1]))
    return None


def permute(func: Callable[..., Tensor], x: PerToken, *args: Any, **kwargs: Any) -> PerToken:
    # Each dimension of this tensor is recognised by its size.
    order = list(func(torch.empty(tuple(range(len(x.shape))), device="meta"), *args, **kwargs).shape)
    if x.axis is None:
        return x.moved(lambda index: index.permute(order))
    features = len(order) + x.axis
    rest = [dim - (dim > features) for dim in order if dim != features]
    return replace(x.moved(lambda index: index.permute(rest)), axis=order.index(features) - len(order))


def copy(func: Callable[..., Tensor], x: PerToken) -> PerToken:
    return x


def getitem(func: Callable[..., Tensor], x: PerToken, key: Any) -> PerToken | None:
    parts = list(key) if type(key) is tuple else [key]
    if not all(part is None or part is ... or type(part) in (int, slice, Tensor) for part in parts):
        return None
    if any(isinstance(part, Tensor) and (part.ndim == 0 or part.dtype == torch.uint8) for part in parts):
        return None
    if x.axis is None:
        return _at(x, parts)
    if x.axis != -1:
        return None

    used = sum(map(_dimensions, parts))
    if used < len(x.shape) and not any(part is ... for part in parts[:-1]):
        return _at(x, parts)
    *positions, features = parts
    if type(features) is slice:
        moved = _at(x, positions)
        kept = range(x.width)[features]
        if kept == range(x.width):
            return moved
        return combined(lambda rows: rows[:, features], [moved]) if len(kept) > 1 and kept.step > 0 else None
    # `log_probs[rows, labels]`
    if used == len(parts) and all(isinstance(part, Tensor) and part.dtype == torch.long for part in parts):
        moved = _at(x, positions)
        if moved.positions == features.shape:
            return picked(moved, torch.where(features < 0, features + x.width, features), features.shape)
    return None


def _dimensions(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.ndim
    return int(part is not None and part is not ...)


def _at(x: PerToken, parts: list[Any]) -> PerToken:
    key = tuple(on_host(part) if isinstance(part, Tensor) else part for part in parts)
    return x.moved(lambda index: index[key])
