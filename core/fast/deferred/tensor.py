"""The tensor that the user's code is given in place of hidden states or logits."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from ...graph import with_gradient_to
from ...upstream import subclasses
from ...upstream.tensors import times_changed
from .history import Result
from .per_token import PerToken

_NUMBERS = itertools.count()
_MADE: list[weakref.WeakValueDictionary[int, Deferred]] = []


class Deferred(Tensor):
    """It has a shape and no memory. `dispatch` makes these, and says what an operation on one does."""

    per_token: PerToken
    result: Result

    @classmethod
    def of(cls, per_token: PerToken, result: Result, strides: Sequence[int] | None = None) -> Deferred:
        blank = partial(subclasses.without_storage, cls, per_token.shape, per_token.sample, strides)
        # A custom `autograd.Function` takes its inputs' places in the graph before it reads their values.
        tensor: Any = with_gradient_to(result.tensor, blank) if per_token.sample.requires_grad else blank()
        tensor.per_token, tensor.result = per_token, result
        result.operation.handed_out.append(weakref.ref(tensor))
        if _MADE:
            _MADE[-1][next(_NUMBERS)] = tensor
        made: Deferred = tensor
        return made

    @property
    def is_pending(self) -> bool:
        return not self.result.operation.is_real

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Only compiled code gets here. Autograd has already recorded the operation, so it gets bare values.
        def values(tensor: Deferred) -> Tensor:
            with enable_reentrant_dispatch():
                compute(tensor, f"{func} reads them")
            return tensor.result.tensor.detach()

        args, kwargs = mapped((args, kwargs or {}), values)
        return func(*args, **kwargs)


def can_defer() -> bool:
    """Whether a computation that is put off now can be done later with the same effect."""
    return not (subclasses.in_custom_function() or subclasses.is_transformed())


@contextmanager
def real_afterwards() -> Iterator[None]:
    """After this block, make real the tensors of it that something still holds, while the model is as it was."""
    made: weakref.WeakValueDictionary[int, Deferred] = weakref.WeakValueDictionary()
    _MADE.append(made)
    try:
        yield
    finally:
        _MADE.pop()
    real(list(made.values()), "the model or the trainer keeps them")


def real(value: Any, reason: str | None) -> Any:
    """`value`, with real tensors for the deferred ones in it. `reason` is as in `compute`."""
    return mapped(value, partial(_made_real, reason=reason))


def compute(tensor: Deferred, reason: str | None) -> None:
    """Give the tensor its values. `reason` completes "computed in full, because", unless deferring isn't to blame."""
    if tensor.is_pending:
        for projection in tensor.per_token.projections if reason else ():
            projection.policy.on_wasted(f"the logits are computed in full: {reason}")
        tensor.result.operation.make_real()


def _made_real(tensor: Deferred, reason: str | None) -> Tensor:
    if isinstance(tensor, Deferred) and tensor.is_pending:
        connected = [each() for operation in tensor.result.operation.connected() for each in operation.handed_out]
        compute(tensor, reason)
        for each in connected:
            _handed_over(each)
    return _handed_over(tensor)


def _handed_over(tensor: Any) -> Tensor:
    """Turn this very object into the real tensor, so that every reference to it sees the same."""
    if not isinstance(tensor, Deferred):
        return tensor  # type: ignore[no-any-return]
    operation, slot = tensor.result
    values, attributes = tensor.result.tensor, vars(tensor)
    # A custom function identifies its inputs when it returns, so this one must stay what it is until then.
    if "per_token" not in attributes or subclasses.in_custom_function() or not operation.can_hand_over(slot):
        return values
    with subclasses.as_plain_tensors(), subclasses.as_ordinary_code():
        if tensor.grad_fn is not None and times_changed(tensor):
            # A custom function that changed the tensor in place has put its own node on the deferred one.
            values = with_gradient_to(tensor, values.detach)
    del attributes["per_token"]
    vars(values).update({name: value for name, value in attributes.items() if name != "result"})
    subclasses.swap(tensor, values)
    operation.results[slot] = tensor
    return tensor


def mapped(value: Any, function: Callable[[Deferred], Any]) -> Any:
    if isinstance(value, Deferred):
        return function(value)
    if isinstance(value, list):
        return [mapped(each, function) for each in value]
    if isinstance(value, tuple) and any(True for _ in deferred_in(value)):
        return tuple(mapped(each, function) for each in value)
    return {name: mapped(each, function) for name, each in value.items()} if type(value) is dict else value


def deferred_in(value: Any) -> Iterator[Deferred]:
    if isinstance(value, Deferred):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from deferred_in(each)
