"""What a tensor was computed from."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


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
