"""A head that returns deferred logits, so that a loss computes them in chunks and at its labels only."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...models.boundary.interception import Interception
from ..model.stock import foreign_code
from .deferred.dispatch import ORDINARY, project
from .deferred.linear_rules import defers
from .deferred.projection import HeadPolicy
from .deferred.tensor import Deferred, can_defer
from .report import LIGHT_HEAD, Report


@contextmanager
def light_head(head: Any, policy: HeadPolicy, report: Report, sharded: bool) -> Iterator[None]:
    if not sharded:
        with Interception(head, partial(_with_products_deferred, policy, report)):
            yield
    elif policy.defers and type(head).forward is nn.Linear.forward and foreign_code(head) is None:
        hook = head.register_forward_hook(lambda _, __, output: _from_copies(policy, report, output))
        with hook, Interception(head, _copies):
            yield
    else:
        if policy.defers:
            report.note(
                LIGHT_HEAD, "the parameters are sharded, and the head has an adapter, a hook or its own forward"
            )
        yield


class _DeferredProducts(TorchFunctionMode):
    """Catches each product with the vocabulary in the head's own code, so that of an adapter too."""

    def __init__(self, policy: HeadPolicy) -> None:
        super().__init__()
        self._policy = policy

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and (logits := _deferred(self._policy, *args)) is not None:
            return logits
        return func(*args, **kwargs or {})


def _deferred(policy: HeadPolicy, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Deferred logits for real hidden states. Deferred states see to that themselves."""
    positions = hidden.shape[:-1]
    if type(hidden) is not Tensor or type(weight) not in ORDINARY or not can_defer():
        return None
    return (
        project(policy, F.linear, hidden, weight, bias)
        if defers(policy, len(weight), positions.numel(), positions)
        else None
    )


def _with_products_deferred(
    policy: HeadPolicy, report: Report, head: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    with _DeferredProducts(policy) if policy.defers and can_defer() else nullcontext():
        logits = forward(*args, **kwargs)
    return _noted(report, logits) if policy.defers else logits


def _copies(head: nn.Linear, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Sharded weights are whole only during this call. Copies that it returns get their gradient through the engine."""
    if len(args) != 1 or isinstance(args[0], Deferred) or not can_defer():
        return forward(*args, **kwargs)
    return tuple(each.clone() for each in (args[0], head.weight, head.bias) if each is not None)


def _from_copies(policy: HeadPolicy, report: Report, output: Any) -> Any:
    if isinstance(output, tuple):
        logits = _deferred(replace(policy, copies_weights=False), *output)
        output = F.linear(*output) if logits is None else logits
    return _noted(report, output)


def _noted(report: Report, logits: Any) -> Any:
    # With one position to a row, nothing was computed in vain.
    is_light = isinstance(logits, Deferred) or (isinstance(logits, Tensor) and logits.shape[1:-1] == (1,))
    report.note(LIGHT_HEAD, None if is_light else "the head's own code needs all its input at once")
    return logits
