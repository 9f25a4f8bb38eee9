"""How our own code reads a tensor that may be deferred: at a few positions, and in chunks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .history import Operation
from .local_graph import LocalGraph
from .per_token import PaddingRead, PerToken, combined
from .tensor import Deferred, can_defer, real


def read(
    function: Callable[..., Sequence[Tensor]], *tensors: Tensor, runs_users_code: bool = False
) -> tuple[Tensor, ...]:
    """`function` of the rows of `tensors`, which have their features last. It has a graph if they have one.

    Args:
        runs_users_code: Whether `function` may also use other tensors that need a gradient.
    """
    with torch.inference_mode(False), torch.enable_grad():
        given = [each if _has_rows(each) else real(each, "their dimensions are in another order") for each in tensors]
        if own := [each for each in given if isinstance(each, Deferred)]:
            operands = [each.result if isinstance(each, Deferred) else each for each in given]
            plain = lambda *whole: function(*map(PerToken.stored, whole))  # noqa: E731
            operation = Operation(plain, operands, own[0].result.operation.policy, own[0].device)
            rows = [each.per_token if isinstance(each, Deferred) else PerToken.stored(each) for each in given]
            if runs_users_code:
                rows = [
                    combined(_Gate.apply, [each, operation.graph]) if each.sample.requires_grad else each
                    for each in rows
                ]
            try:
                return operation.as_read(function(*rows), always_direct=runs_users_code)
            except PaddingRead:
                del operation
        return tuple(function(*map(PerToken.stored, real(given, None))))


def rows_at(tensor: Tensor, places: Tensor) -> Tensor:
    """The features at `places`, shaped `(n, features)`. They must not be changed in place."""
    return read(lambda rows: [rows.rows(places)], tensor)[0]


def _has_rows(tensor: Tensor) -> bool:
    return isinstance(tensor, Deferred) and tensor.is_pending and tensor.per_token.axis == -1 and can_defer()


class _Gate(torch.autograd.Function):
    """Stops the gradient once `graph` carries it. The other tensors of the user's code still get theirs directly."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, graph: LocalGraph) -> Tensor:
        ctx.graph = graph
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        return None if ctx.graph.is_built else grad, None


def row_sampler(tensor: Tensor, count: int = 8) -> Callable[[Tensor], Tensor]:
    """Takes a few of the rows that `tensor` has now, by which to tell whether another call gave the same."""
    is_partial = isinstance(tensor, Deferred) and tensor.is_pending
    places = tensor.per_token.known_places if is_partial else torch.arange(tensor.shape[:-1].numel())  # type: ignore[attr-defined]
    return lambda other: rows_at(other, places[:: max(1, len(places) // count)]).detach()
