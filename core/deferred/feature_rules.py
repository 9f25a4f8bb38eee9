"""Operations that compute on each position's features alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import on_host
from .head import LinearHead
from .recipe import Recipe, Stored, Weights, combined, narrowed

# An expression such as `x * x.sigmoid()` computes `x` twice, so a long chain of them is cheaper computed whole.
_MOST_COLUMNS = 16
_PRODUCTS = ("mul", "__mul__", "__rmul__", "multiply", "__and__", "logical_and")
_QUOTIENTS = ("div", "__truediv__", "true_divide")


def elementwise(func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Recipe | None:
    values = [*args, *kwargs.values()]
    recipes = [each for each in values if isinstance(each, Recipe)]
    shape = torch.broadcast_shapes(*(each.shape for each in values if isinstance(each, Recipe | Tensor)))
    has_features = any(recipe.axis is not None for recipe in recipes)
    positions = torch.Size(shape[:-1] if has_features else shape)
    if (
        kwargs.get("inplace")
        or any(has_features and recipe.axis != -1 and (recipe.axis or recipe.shape[-1] != 1) for recipe in recipes)
        or positions.numel() > max(recipe.positions.numel() for recipe in recipes)
        or (len(recipes) > 1 and sum(len(recipe.columns) for recipe in recipes) > _MOST_COLUMNS)
    ):
        return None

    def aligned(value: Any) -> Any:
        if isinstance(value, Tensor):
            # The copy keeps the values of today, whatever is done to the original before they are read.
            value, width = value.clone(), value.shape[-1] if has_features and value.ndim else 1
            if value.numel() == width:
                return value.flatten() if value.ndim else value
            rows = value.reshape(-1, width)
            value = Recipe.of(Stored(rows), value.shape, rows[:0].clone())
        if not isinstance(value, Recipe):
            return value
        is_column = has_features and value.axis is None
        moved = value.moved(lambda index: (index[..., 0] if is_column else index).expand(positions))
        return replace(moved, axis=-1) if is_column else moved

    operands = list(map(aligned, values))
    for place, needed in _needed(func, args, has_features).items():
        if isinstance(args[place], Recipe):
            needed = (needed[..., 0] if has_features else needed).expand(positions)
            operands[place] = operands[place].only(needed) if not needed.all() else operands[place]
            if has_features and operands[place].axis is None:
                operands[place] = operands[place].moved(lambda index: index[..., 0])

    count, names = len(args), list(kwargs)
    result = combined(lambda *rows: func(*rows[:count], **dict(zip(names, rows[count:], strict=True))), operands)
    if len(recipes) == 1 and not kwargs and isinstance(operands[0], Recipe):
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
        return {1: on_host(masks[0]).clone(), 2: ~on_host(masks[0])}
    return {}


def _folded(x: Recipe, name: str, others: Sequence[Any]) -> LinearHead | None:
    """The linear head that gives the result of this operation on `x`, if there is one."""
    head, other = x.head, others[0] if len(others) == 1 else None
    if head is None or x.is_log_softmax:
        return None
    if name == "tanh" and head.cap is None:
        return replace(head, cap=1.0)
    if type(other) in (int, float) and other and name in (*_PRODUCTS[:4], *_QUOTIENTS):
        return head.tempered(other if name in _QUOTIENTS else 1 / other)
    if name in ("add", "__add__") and head.cap is None and isinstance(other, Tensor) and other.shape == (x.width,):
        return replace(head, bias=other / head.scale + (0 if head.bias is None else head.bias))
    return None


def _with_head(result: Recipe, x: Recipe, head: LinearHead | None, is_log_softmax: bool = False) -> Recipe:
    if head is None or result.sample.requires_grad != x.sample.requires_grad:
        return result
    if not result.sample.is_floating_point() or result.sample.itemsize < head.dtype.itemsize:
        return result
    return replace(result, head=head, known=x.known, is_log_softmax=is_log_softmax)


def cast(func: Callable[..., Tensor], x: Recipe, *args: Any, **kwargs: Any) -> Recipe | None:
    sample = func(x.sample, *(each.sample if isinstance(each, Recipe) else each for each in args), **kwargs)
    if sample is x.sample:
        return x
    if sample.device != x.sample.device or "memory_format" in kwargs:
        return None
    result = replace(combined(Tensor.to, [x, sample.dtype]), axis=x.axis)
    return _with_head(result, x, x.head, x.is_log_softmax)


def detach(func: Callable[..., Tensor], x: Recipe) -> Recipe:
    return replace(combined(Tensor.detach, [x]), axis=x.axis)


def along_features(func: Callable[..., Tensor], x: Recipe, dim: Any = None, *args: Any, **kwargs: Any) -> Recipe | None:
    """A softmax or a reduction."""
    if x.axis != -1 or type(dim) is not int or dim not in (-1, len(x.shape) - 1):
        return None
    dimensions = func(x.sample, -1, *args, **kwargs).ndim
    if "softmax" in func.__name__:
        result = combined(lambda rows: func(rows, -1, *args, **kwargs), [x])
        return _with_head(result, x, x.head if func.__name__ == "log_softmax" else None, is_log_softmax=True)
    result = combined(lambda rows: func(rows, -1, *args, **kwargs).reshape(-1, 1), [x])
    return narrowed(result, (*x.positions, 1) if dimensions == 2 else x.positions)


def normalize(func: Callable[..., Tensor], x: Recipe, shape: Sequence[int], **kwargs: Any) -> Recipe | None:
    if x.axis != -1 or len(shape) != 1 or any(isinstance(each, Recipe) for each in kwargs.values()):
        return None
    kwargs = {name: each.clone() if isinstance(each, Tensor) else each for name, each in kwargs.items()}
    return combined(lambda rows: func(rows, shape, **kwargs), [x])


def linear(func: Callable[..., Tensor], x: Recipe, weight: Tensor, bias: Tensor | None = None) -> Recipe | None:
    if x.axis != -1 or not isinstance(weight, Tensor) or weight.ndim != 2 or isinstance(bias, Recipe):
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    weights = Weights([each for each in (weight, bias) if each is not None])
    shape = (*x.positions, len(weight))
    if len(weight) < max(x.width, 2):
        result = combined(F.linear, [x, weight, bias])
        return narrowed(replace(result, weights=(*result.weights, weights)), shape)
    result = replace(combined(F.linear, [Recipe.of(x, x.shape, x.sample), weight, bias]), weights=(weights,))
    return replace(result, head=LinearHead(weight, bias, result.sample.dtype))


def matmul(func: Callable[..., Tensor], x: Recipe, matrix: Tensor) -> Recipe | None:
    return linear(func, x, matrix.T) if isinstance(matrix, Tensor) and matrix.ndim == 2 else None


def dropout(
    func: Callable[..., Tensor], x: Recipe, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Recipe | None:
    if not training or not p:
        return x
    # The mask is drawn now, as it would be for a real tensor, so that every reader sees the same one.
    return None if inplace else elementwise(Tensor.mul, x, F.dropout(x.sample.new_ones(x.shape), p))
