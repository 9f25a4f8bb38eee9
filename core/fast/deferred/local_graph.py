"""A node of the autograd graph whose backward pass can be supplied later.

A graph can't be edited. So each operation on a deferred tensor leaves such a node where plain PyTorch would have left
its own. Gradients go past it, until the tensors are made real: from then on all of them go through it, even those of
results that were handed out earlier. That is what lets a hook or `autograd.grad` see the whole gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ...graph import with_gradient_to
from ...upstream.tensors import keeps_graph

Gradients = Sequence[Tensor | None]


def placeholder(like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """A tensor that has a shape, but memory for one number."""
    shape = like.shape if shape is None else shape
    return torch.empty_strided(shape, [0] * len(shape), dtype=like.dtype, device=like.device)


class LocalGraph:
    """The ordinary graph of one operation, from stand-ins for its operands to its results.

    Args:
        is_reentrant: Whether it holds reentrant checkpoints, which give parameters their gradients themselves.
    """

    def __init__(self, is_reentrant: bool = False) -> None:
        self.is_built, self._is_reentrant, self._is_shared = False, is_reentrant, False
        self._inputs: list[Tensor] = []
        self._operands: list[Tensor] = []
        self._outputs: list[GradientEdge | None] = []

    def clear(self) -> None:
        """Forget the inputs of an attempt that an exception has cut short."""
        self._inputs, self._operands = [], []

    def stand_in(self, operand: Tensor) -> Tensor:
        """The values of the next operand, in a tensor whose gradient this graph will hand to that operand."""
        leaf = placeholder(operand).requires_grad_(operand.requires_grad)
        self.add_input(leaf, operand)
        return with_gradient_to(leaf, operand.detach)

    def add_input(self, own: Tensor, operand: Tensor) -> None:
        """The gradient of `own`, a tensor of this graph, is that of the node's next operand."""
        self._inputs.append(own)
        self._operands.append(with_gradient_to(operand, partial(placeholder, operand)))

    def finish(self, outputs: Sequence[Tensor | None]) -> None:
        self._outputs = [
            get_gradient_edge(each) if each is not None and each.requires_grad else None for each in outputs
        ]
        self.is_built = True

    def backward(self, grads: Gradients) -> Gradients:
        pairs = [(out, grad) for out, grad in zip(self._outputs, grads, strict=True) if out and grad is not None]
        wanted = [each for each in self._inputs if each.requires_grad]
        if not pairs or (not wanted and not self._is_reentrant):
            return [None] * len(self._inputs)
        outputs, seeds = map(list, zip(*pairs, strict=True))
        if self._is_reentrant:
            torch.autograd.backward(outputs, seeds, retain_graph=keeps_graph())
            found: Gradients = [each.grad if each.is_leaf else None for each in wanted]
            for leaf in (each for each in wanted if each.is_leaf):
                leaf.grad = None
        elif torch.is_grad_enabled():
            found = self._differentiable(outputs, seeds, wanted)
        else:
            keep = self._is_shared or keeps_graph()
            found = torch.autograd.grad(outputs, wanted, seeds, retain_graph=keep, allow_unused=True)
        rest = iter(found)
        return [next(rest) if each.requires_grad else None for each in self._inputs]

    def _differentiable(self, outputs: list[Any], seeds: list[Tensor], wanted: list[Tensor]) -> Gradients:
        """For `create_graph=True`. The gradients get a node of their own, whose graph continues this one."""
        second = LocalGraph()
        second._inputs, second._operands = list(self._inputs), list(self._operands)
        self._is_shared = second._is_shared = True
        found = torch.autograd.grad(
            outputs, wanted, list(map(second.stand_in, seeds)), create_graph=True, allow_unused=True
        )
        values = [each for each in found if each is not None]
        second.finish(values)
        rest = iter(
            join(second, second._operands, [each.detach() for each in values], [v.requires_grad for v in values])
        )
        return [None if each is None else next(rest) for each in found]


def join(
    graph: LocalGraph,
    operands: Sequence[Tensor],
    results: Sequence[Tensor],
    differentiable: Sequence[bool],
    direct: Sequence[Tensor] = (),
    owner: object = None,
    always_direct: bool = False,
) -> tuple[Tensor, ...]:
    """`results`, which are new tensors, as the outputs of a node that `graph` will serve.

    Args:
        direct: The same values with a graph that goes past the operands. It gets the gradient until `graph` is built.
        owner: What must live as long as the node.
        always_direct: Whether `direct` gets the gradient even then.
    """
    if not any(differentiable):
        return tuple(results)
    options = graph, (results, differentiable), len(direct), owner, always_direct
    joined: tuple[Tensor, ...] = _Join.apply(options, *direct, *operands)  # type: ignore[no-untyped-call]
    return joined


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.graph, (results, differentiable), ctx.direct, ctx.owner, ctx.always_direct = options
        ctx.operands = len(tensors) - ctx.direct
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(each for each, flag in zip(results, differentiable, strict=True) if not flag))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not keeps_graph():
            ctx.owner = None
        if not ctx.graph.is_built:
            return None, *grads[: ctx.direct], *[None] * ctx.operands
        return None, *(grads if ctx.always_direct else [None] * ctx.direct), *ctx.graph.backward(grads)
