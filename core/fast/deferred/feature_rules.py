"""Operations that compute on each position's features alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...devices import on_host
from .formula import Column
from .head import LinearHead
from .per_token import PerToken, combined, index_of, narrowed

_PRODUCTS = ("mul", "__mul__", "__rmul__", "multiply", "__and__", "logical_and")
_QUOTIENTS = ("div", "__truediv__", "true_divide")


def elementwise(func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> PerToken | None:
    values = [*args, *kwargs.values()]
    own = [each for each in values if isinstance(each, PerToken)]
    shapes = {each.shape for each in values if isinstance(each, PerToken | Tensor)}
    shape = own[0].shape if len(shapes) == 1 else torch.broadcast_shapes(*shapes)
    has_features = any(each.axis is not None for each in own)
    positions = torch.Size(shape[:-1] if has_features else shape)
    if (
        kwargs.get("reduction", "none") != "none"
        or any(has_features and each.axis != -1 and (each.axis or each.shape[-1:] != (1,)) for each in own)
        or positions.numel() > max(each.positions.numel() for each in own)
        or (func is torch.where and len(values) != 3)
    ):
        return None

    def aligned(value: Any) -> Any:
        if isinstance(value, Tensor):
            width = value.shape[-1] if has_features and value.ndim else 1
            if value.numel() == width:
                return value.flatten() if value.ndim else value
            value = PerToken.stored(value if has_features else value[..., None])
            value = value if has_features else value.moved(lambda index: index[..., 0])
        if not isinstance(value, PerToken) or (value.positions == positions and has_features == bool(value.axis)):
            return value
        is_column = has_features and value.axis is None
        moved = value.moved(lambda index: (index[..., 0] if is_column else index).expand(positions))
        return replace(moved, axis=-1) if is_column else moved

    operands = list(map(aligned, values))
    if not all(each.is_complete for each in own):
        for place, needed in _needed(func, args, has_features).items():
            if isinstance(args[place], PerToken):
                operands[place] = operands[place].filled(
                    ~(needed[..., 0] if has_features else needed).expand(positions)
                )

    count, names = len(args), list(kwargs)
    result = combined(lambda *rows: func(*rows[:count], **dict(zip(names, rows[count:], strict=True))), operands)
    if len(own) == 1 and not kwargs and isinstance(args[0], PerToken):
        return _with_head(result, operands[0], _folded(operands[0], func.__name__, operands[1:]))
    return result


def _needed(func: Callable[..., Tensor], args: Sequence[Any], has_features: bool) -> dict[int, Tensor]:
    """For each argument that a mask hides in part, the positions where it is visible, on the host."""
    # A mask that is being trained hides nothing.
    masks = {place: each for place, each in enumerate(args) if isinstance(each, Tensor) and not each.requires_grad}
    masks = {place: mask for place, mask in masks.items() if mask.ndim and (not has_features or mask.shape[-1] == 1)}
    if func.__name__ in _PRODUCTS and len(args) == 2:
        return {1 - place: on_host(mask) != 0 for place, mask in masks.items()}
    if func.__name__ == "masked_fill" and 1 in masks:
        return {0: ~on_host(masks[1])}
    if func is torch.where and len(args) == 3 and 0 in masks:
        return {1: on_host(masks[0]), 2: ~on_host(masks[0])}
    return {}


def _folded(x: PerToken, name: str, others: Sequence[Any]) -> LinearHead | None:
    """The linear head that gives the result of this operation on `x`, if there is one."""
    head, other = x.head, others[0] if len(others) == 1 else None
    if head is None or x.is_log_softmax or x.sample.requires_grad > torch.is_grad_enabled():
        return None
    if name == "tanh" and head.cap is None:
        return replace(head, cap=1.0)
    if type(other) in (int, float) and other and name in (*_PRODUCTS[:4], *_QUOTIENTS):
        return head.tempered(other if name in _QUOTIENTS else 1 / other)
    # A head's bias is rounded to the type of the product.
    is_bias = isinstance(other, Tensor) and other.shape == (x.width,) and other.itemsize <= head.dtype.itemsize
    if name in ("add", "__add__") and head.cap is None and isinstance(other, Tensor) and is_bias:
        return replace(head, bias=other / head.scale + (0 if head.bias is None else head.bias))
    return None


def _with_head(result: PerToken, x: PerToken, head: LinearHead | None, is_log_softmax: bool = False) -> PerToken:
    if head is None or result.sample.requires_grad != x.sample.requires_grad or result.sample.device != x.sample.device:
        return result
    if not result.sample.is_floating_point() or result.sample.itemsize < head.dtype.itemsize:
        return result
    return replace(result, head=head, is_log_softmax=is_log_softmax)


def cast(func: Callable[..., Tensor], x: PerToken, *args: Any, **kwargs: Any) -> PerToken | None:
    sample = func(x.sample, *(each.sample if isinstance(each, PerToken) else each for each in args), **kwargs)
    if sample is x.sample:
        return x
    if "memory_format" in kwargs:
        return None
    result = replace(combined(Tensor.to, [x, sample.device, sample.dtype]), axis=x.axis)
    return _with_head(result, x, x.head, x.is_log_softmax)


def detach(func: Callable[..., Tensor], x: PerToken) -> PerToken:
    if x.formula is None:
        return replace(x, columns=(Column(x.columns[0].rows.detach(), x.columns[0].index),), sample=x.sample.detach())
    return replace(combined(Tensor.detach, [x]), axis=x.axis)


def along_features(
    func: Callable[..., Tensor], x: PerToken, dim: Any = None, *args: Any, **kwargs: Any
) -> PerToken | None:
    """A softmax or a reduction."""
    if x.axis != -1 or type(dim) is not int or dim not in (-1, len(x.shape) - 1):
        return None
    sample = func(x.sample, -1, *args, **kwargs)
    if "softmax" in func.__name__:
        result = combined(lambda rows: func(rows, -1, *args, **kwargs), [x])
        return _with_head(result, x, x.head if func.__name__ == "log_softmax" else None, is_log_softmax=True)
    shape = (*x.positions, 1) if sample.ndim == 2 else x.positions
    if func.__name__ != "logsumexp" or x.head is None or x.is_log_softmax:
        return narrowed(lambda rows: func(rows, -1, *args, **kwargs).reshape(-1, 1), [x], shape)
    x.charge(len(x.known_places), is_fused=True)
    labels = x.sample.new_zeros(len(x.known_places), dtype=torch.long)
    rows = x.statistics(x.known_places, labels, ())["logsumexp"].to(sample.dtype)
    return PerToken.of(rows[:, None], index_of(x.known), shape)


def normalize(func: Callable[..., Tensor], x: PerToken, shape: Sequence[int], **kwargs: Any) -> PerToken | None:
    if x.axis != -1 or len(shape) != 1 or any(isinstance(each, PerToken) for each in kwargs.values()):
        return None
    return combined(lambda rows: func(rows, shape, **kwargs), [x])
