"""A head that returns deferred logits, so that a loss computes them in chunks and at its labels only."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..deferred.recipe import Recipe
from ..deferred.tensor import Deferred, can_defer, defer
from ..upstream.models import intercepted
from .report import LIGHT_HEAD, Report
from .stock import foreign_code


@contextmanager
def light_head(head: Any, report: Report, sharded: bool, fused: bool = False) -> Iterator[None]:
    report.vocabularies.add(head.out_features)
    if not sharded:
        with intercepted(head, partial(_on_deferred_input, report, fused)):
            yield
    elif type(head).forward is nn.Linear.forward and foreign_code(head) is None:
        hook = head.register_forward_hook(lambda _, __, output: _from_copies(report, fused, output))
        with hook, intercepted(head, _copies):
            yield
    else:
        report.note(LIGHT_HEAD, "the parameters are sharded, and the head has an adapter, a hook or its own forward")
        yield


def _on_deferred_input(
    report: Report, fused: bool, head: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Whatever the head does to its input, adapters included, is then deferred too."""
    if not args:
        return forward(**kwargs)
    return _noted(report, fused, forward(_deferred(report, args[0]), *args[1:], **kwargs))


def _copies(head: nn.Linear, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Sharded weights are whole only during this call. Copies that it returns get their gradient through the engine."""
    if len(args) != 1 or not can_defer():
        return forward(*args, **kwargs)
    return tuple(each.clone() for each in (args[0], head.weight, head.bias) if each is not None)


def _from_copies(report: Report, fused: bool, output: Any) -> Any:
    if not isinstance(output, tuple):
        return output
    logits = _deferred(report, output[0]) @ output[1].T
    return _noted(report, fused, logits + output[2].to(logits.dtype) if len(output) == 3 else logits)


def _deferred(report: Report, hidden: Tensor) -> Tensor:
    if type(hidden) is not Tensor or hidden.ndim < 2 or not can_defer():
        return hidden
    return defer(Recipe.stored(hidden.clone()), report, torch.clone, [hidden])


def _noted(report: Report, fused: bool, logits: Any) -> Any:
    report.note(LIGHT_HEAD, None if isinstance(logits, Deferred) else "the head's own code needs all its input at once")
    if fused and isinstance(logits, Deferred) and (recipe := logits.deferred.recipe).head is not None:
        logits.deferred.recipe = replace(recipe, head=replace(recipe.head, fused=True))
    return logits
