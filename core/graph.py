"""Reading the autograd graph, and choosing where in it a tensor's gradient goes."""

import heapq
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .upstream.tensors import gradient_layouts, order_of


def leaves_by_distance(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """The tensors that a backward pass from `tensors` would give a gradient, in groups, the nearest first."""
    nodes: list[Any] = list(dict.fromkeys(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None))
    seen = set(nodes)
    while nodes:
        yield [node.variable for node in nodes if hasattr(node, "variable")]
        parents = dict.fromkeys(parent for node in nodes for parent, _ in node.next_functions)
        nodes = [parent for parent in parents if parent is not None and parent not in seen]
        seen.update(nodes)


def leaves(*tensors: Tensor) -> Iterator[Tensor]:
    return (leaf for group in leaves_by_distance(*tensors) for leaf in group)


def with_gradient_to(target: Tensor, make: Callable[[], Tensor]) -> Tensor:
    """The new tensor that `make` returns. Its gradient goes to `target`, which has the same shape."""
    with torch.enable_grad():
        result: Tensor = _Redirect.apply(make, target) if target.requires_grad else make()  # type: ignore[no-untyped-call]
    return result


class _Redirect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], target: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        return None, grad


@torch.no_grad()
def gradients_without_hooks(tensor: Tensor, grad: Tensor) -> dict[Tensor, Tensor] | None:
    """What a backward pass would give each leaf. The nodes are called one by one, so that no hook sees this gradient.

    Returns:
        None if the graph has a custom `autograd.Function`, whose backward is code that we don't know.
    """
    found: dict[Tensor, Tensor] = {}
    waiting: dict[Any, list[Any]] = {}
    queue: list[tuple[int, int, Any]] = []

    def send(node: Any, slot: int, value: Tensor) -> None:
        layouts = gradient_layouts(node)
        value = value.sum_to_size(layouts[slot].shape).to(layouts[slot].dtype)
        if hasattr(node, "variable"):
            found[node.variable] = found.get(node.variable, 0) + value
            return
        if node not in waiting:
            waiting[node] = [None] * len(layouts)
            heapq.heappush(queue, (-order_of(node), id(node), node))
        waiting[node][slot] = value if waiting[node][slot] is None else waiting[node][slot] + value

    edge = torch.autograd.graph.get_gradient_edge(tensor)
    send(edge.node, edge.output_nr, grad)
    while queue:
        node = heapq.heappop(queue)[2]
        values = waiting.pop(node)
        # This function only marks the place of a module's backward hooks.
        if node.name() != "BackwardHookFunctionBackward":
            if isinstance(node, BackwardCFunction):
                return None
            values = node(*values)
        for (parent, slot), value in zip(
            node.next_functions, values if isinstance(values, list | tuple) else [values], strict=True
        ):
            if parent is not None and value is not None:
                send(parent, slot, value)
    return found
