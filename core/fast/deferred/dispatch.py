"""What happens when PyTorch is asked for an operation on a deferred tensor.

A rule computes it on the rows if it can. Failing that, a tensor that is known everywhere is copied for the operation.
Otherwise the tensor is made real, with all that is connected to it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...devices import copied
from ...upstream import subclasses
from ...upstream.tensors import base_of_view, times_changed, tree_flatten
from . import feature_rules, linear_rules
from .history import Operation, Result
from .per_token import PaddingRead, PerToken
from .projection import HeadPolicy, OverBudget
from .rules import ALIASING, METADATA, PRODUCTS, RULES, WATCHING
from .tensor import Deferred, can_defer, deferred_in, mapped, real

# Each operation costs some Python. Past this many in a row, that outweighs what the rows save.
_MOST_OPERATIONS = 256
_MOST_STEPS = 64


class _Dispatching(Deferred):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _operate(func, args, kwargs or {})


defer = _Dispatching.of
ORDINARY = (Tensor, nn.Parameter, _Dispatching)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _operate(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func in METADATA and all(each.is_pending for each in deferred_in(args)):
        with subclasses.as_plain_tensors():
            return func(*args, **kwargs)
    name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    reason: str | None = f"`{name}` needs all their values"
    if func in WATCHING:
        return _watch(func, args, kwargs, f"`{name}` needs their whole gradient")
    args, kwargs = mapped((args, kwargs), lambda each: each if each.is_pending else real(each, None))
    if (own := list(deferred_in((args, kwargs)))) and can_defer():
        try:
            if (result := _without_padding(func, args, kwargs, own)) is not None:
                return result
        except (PaddingRead, OverBudget):
            reason = None
    args, kwargs = real((args, kwargs), reason)
    return func(*args, **kwargs)


def _without_padding(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], own: list[Deferred]) -> Any:
    def lacks_padding() -> bool:
        return any(operation.lacks_padding for each in own for operation in each.result.operation.connected())

    while True:
        try:
            result = _by_rule(func, args, kwargs, own)
            can_copy = result is None and all(each.per_token.is_complete for each in own) and lacks_padding()
            return _on_copies(func, args, kwargs, own) if can_copy else result
        except OverBudget:
            # Whole logits would take another call of the model, so this pass goes on in chunks.
            if not lacks_padding():
                raise


def _watch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
    def watched(tensor: Deferred, as_input: bool) -> Tensor:
        operation, slot = tensor.result
        values: Tensor = real(tensor, reason)
        return values if operation.can_hand_over(slot) else operation.watched(slot, as_input)

    if func is torch.autograd.grad:
        args = real(args[0], reason), mapped(args[1], partial(watched, as_input=True))
    elif func in (torch.autograd.backward, Tensor.backward):
        for each in list(deferred_in(kwargs.get("inputs"))):
            watched(each, as_input=False).retain_grad()
        kwargs = kwargs | {"inputs": mapped(kwargs.get("inputs"), partial(watched, as_input=True))}
    else:
        args = mapped(args, partial(watched, as_input=False))
    args, kwargs = real((args, kwargs), reason)
    return func(*args, **kwargs)


def _by_rule(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], own: list[Deferred]) -> Tensor | None:
    values, first = [*args, *kwargs.values()], own[0]
    if func not in RULES and func not in PRODUCTS and func is not F.dropout:
        return None
    if "out" in kwargs or kwargs.get("inplace") or len(own) > sum(isinstance(each, Deferred) for each in values):
        return None
    if any(isinstance(each, Tensor) and type(each) not in ORDINARY for each in values):
        return None
    if any(each.result.operation.depth > _MOST_OPERATIONS for each in own):
        return None
    if any(each.per_token.formula and len(each.per_token.formula.steps) > _MOST_STEPS for each in own):
        return None
    rule = RULES.get(func)
    if rule is not feature_rules.elementwise and not (args and first is args[0]):
        return None
    try:
        if func is F.dropout:
            return _dropout(*args, **kwargs)
        if rule is None:
            return project(first.result.operation.policy, func, *args, **kwargs)
        return _apply(rule, func, args, kwargs, first)
    except torch.OutOfMemoryError:
        raise
    except (TypeError, ValueError, IndexError, RuntimeError, AttributeError):
        # Arguments that a rule doesn't expect are left to the real operation, which may raise its own error.
        return None


def _dropout(x: Deferred, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    # The mask is drawn as it would be for a real tensor.
    return x * F.dropout(x.per_token.sample.new_ones(x.shape), p) if training and p else x


def _apply(rule: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], first: Deferred) -> Tensor | None:
    operands: list[Result | Tensor] = []
    pairs = [_captured(each, operands) for each in (*args, *kwargs.values())]
    result = _call(partial(rule, func), list(kwargs), [each[0] for each in pairs])
    if result is None:
        return None
    function = partial(_with_operands, func, list(kwargs), [each[1] for each in pairs])
    sample, strides = first.per_token.sample, None
    if isinstance(result, PerToken) and rule in ALIASING and len(operands) == 1:
        # PyTorch itself says whether this is a view, on a tensor with the same strides and no memory.
        twin = torch.empty_strided(first.per_token.shape, first.stride(), dtype=sample.dtype, device="meta")
        if (moved := function(twin)) is twin:
            return first
        strides = moved.stride() if rule is feature_rules.detach or base_of_view(moved) is not None else None
    elif result is first.per_token:
        return first
    if isinstance(result, PerToken) and strides is None and func is not Tensor.contiguous:
        # PyTorch would give the result the order in memory of such an operand.
        tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        if func.__name__ not in ("cross_entropy", "nll_loss") and not all(map(_is_in_order, tensors)):
            return None
    return _recorded(Operation(function, operands, first.result.operation.policy, sample.device), result, strides)


def _recorded(operation: Operation, result: PerToken | Tensor, strides: Sequence[int] | None = None) -> Tensor:
    """What an operation returns: a real tensor if all of it is in memory, and otherwise a deferred one."""
    if isinstance(result, Tensor):
        return operation.as_read([result])[0]
    if result.sample.requires_grad and not torch.is_grad_enabled():
        result = feature_rules.detach(Tensor.detach, result)
    if strides is not None:
        operation.as_view()
        return defer(result, Result(operation), strides)
    if result.formula is None and result.is_complete:
        return operation.as_read([result.whole()])[0]
    operation.as_deferred([result])
    return defer(result, Result(operation))


def project(policy: HeadPolicy, func: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """A product of `x`, which may be real, with a matrix. None if it is to be taken plainly."""
    if isinstance(weight, Deferred) or isinstance(bias, Deferred) or weight.ndim != 2 or x.ndim < 2:
        return None
    if not isinstance(x, Deferred) and x.shape == weight.shape[1:] * 2:
        return None  # These are no hidden states. DoRA passes an identity matrix through a layer to read its weight.
    given = x.result if isinstance(x, Deferred) else x.clone()
    rows = x.per_token if isinstance(x, Deferred) else PerToken.stored(given)  # type: ignore[arg-type]
    if (found := linear_rules.linear(policy, rows, weight if func is F.linear else weight.T, bias)) is None:
        return None
    result, function, weights = found
    return _recorded(Operation(function, [given, *weights], policy, x.device), result)


def _on_copies(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], own: list[Deferred]) -> Any:
    """The operation on real copies, which spares the padding's call. None unless it is sure to be the same."""
    # What has been written into another tensor can't be taken back, so such a call is made once or not at all.
    name = func.__name__
    is_writer = name.startswith(("__i", "__set")) if name.endswith("__") else name.endswith("_")
    writes = "out" in kwargs or (is_writer and not (args and isinstance(args[0], Deferred)))
    if writes and ("out" in kwargs or not isinstance(args[0], Tensor) or name.startswith(("__set", "set_"))):
        return None
    copies: dict[int, Tensor] = {}
    for tensor in {id(each): each for each in own}.values():
        tensor.per_token.charge(tensor.per_token.positions.numel(), is_fused=True)
        operation = Operation(torch.clone, [tensor.result], tensor.result.operation.policy, tensor.device)
        copies[id(tensor)] = operation.as_read([tensor.per_token.whole()])[0]
    versions = list(map(times_changed, copies.values()))
    args, kwargs = mapped((args, kwargs), lambda each: copies[id(each)])
    result = func(*args, **kwargs)
    if writes or func in (Tensor.tolist, Tensor.item):
        return result
    # A view, a change in place or a pointer would have to be of the tensor itself.
    parts = list(result) if isinstance(result, tuple) else tree_flatten(result)[0]
    if not all(type(each) is Tensor for each in parts) or versions != list(map(times_changed, copies.values())):
        return None
    storages = {each.untyped_storage().data_ptr() for each in copies.values()}
    return None if any(each.untyped_storage().data_ptr() in storages for each in parts) else result


def _is_in_order(tensor: Tensor) -> bool:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and stride]
    return strides == sorted(strides, reverse=True)


class _Slot(int):
    """Stands for an operand among a call's arguments."""


def _captured(value: Any, operands: list[Result | Tensor]) -> tuple[Any, Any]:
    """An argument as a rule takes it, and as it is kept for the plain operation. Its tensors join `operands`."""
    if type(value) is tuple:
        parts = [_captured(each, operands) for each in value]
        return tuple(each[0] for each in parts), tuple(each[1] for each in parts)
    if not isinstance(value, Tensor):
        return value, list(value) if type(value) is list else value
    operands.append(value.result if isinstance(value, Deferred) else copied(value))
    return value.per_token if isinstance(value, Deferred) else operands[-1], _Slot(len(operands) - 1)


def _filled(value: Any, operands: Sequence[Tensor]) -> Any:
    if type(value) is tuple:
        return tuple(_filled(each, operands) for each in value)
    return operands[value] if type(value) is _Slot else value


def _with_operands(func: Any, names: list[str], values: list[Any], *operands: Tensor) -> Any:
    return _call(func, names, [_filled(each, operands) for each in values])


def _call(function: Callable[..., Any], names: list[str], values: list[Any]) -> Any:
    """The last of `values` are given by these names."""
    count = len(values) - len(names)
    return function(*values[:count], **dict(zip(names, values[count:], strict=True)))
