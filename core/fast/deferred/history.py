"""The operations that were applied to deferred tensors, each with all that it needs to be run plainly."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...model.modes import Modes
from ...upstream.subclasses import as_ordinary_code
from .local_graph import LocalGraph, join, placeholder
from .per_token import PerToken
from .projection import HeadPolicy

_NUMBERS = itertools.count()


class Result(NamedTuple):
    operation: Operation
    slot: int = 0

    @property
    def tensor(self) -> Tensor:
        return self.operation.results[self.slot]


class Operation:
    """One call, as it was made.

    Args:
        function: The plain operation, from real operands to a real tensor or a tuple of them.
        operands: Results of earlier operations, and real tensors that nothing else will change.

    Attributes:
        results: A placeholder for each result. It is in the autograd graph already, and gets its values in `make_real`.
        handed_out: The deferred tensors that stand for the results.
        depth: How many operations lead up to this one.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        operands: Sequence[Result | Tensor],
        policy: HeadPolicy,
        device: torch.device,
    ) -> None:
        self.policy, self.graph, self.is_real = policy, LocalGraph(), False
        self.results: list[Tensor] = []
        self.handed_out: list[weakref.ref[Tensor]] = []
        self._call: Any = function, operands
        self._modes, self._number, self._is_view = Modes.now(device), next(_NUMBERS), False
        self._parents = [each.operation for each in operands if isinstance(each, Result)]
        self._children: list[weakref.ref[Operation]] = []
        self.depth: int = 1 + max((parent.depth for parent in self._parents), default=0)
        for parent in self._parents:
            parent._children.append(weakref.ref(self))

    # ---- Exactly one of these follows the constructor ----

    def as_deferred(self, results: Sequence[PerToken], further: Sequence[Tensor] = ()) -> None:
        """`further` are operands that only `_run` knows."""
        blanks = [placeholder(each.sample, each.shape) for each in results]
        differentiable = [each.sample.requires_grad for each in results]
        self.results = list(join(self.graph, [*self._operands(), *further], blanks, differentiable))

    def as_view(self) -> None:
        """A view of the placeholder is a real view, so PyTorch itself will pass on a change in place."""
        self._is_view, self.results = True, [self._call[0](*self._operands())]

    def as_read(self, values: Sequence[Tensor], always_direct: bool = False) -> tuple[Tensor, ...]:
        """Real results that were computed from the rows, in the form to hand out."""
        # Rows that are kept for a later reader must not see a change in place.
        copies = [each.detach().clone() if each.ndim < 2 else each.detach() for each in values]
        flags = [each.requires_grad and torch.is_grad_enabled() for each in values]
        return join(self.graph, self._operands(), copies, flags, values, self, always_direct)

    # ---- Falling back ----

    def connected(self) -> list[Operation]:
        """This operation and all others that share a tensor with it, however indirectly, in their order."""
        found, waiting = {self}, [self]
        while waiting:
            operation = waiting.pop()
            near = (*operation._parents, *(child() for child in operation._children))
            waiting += (new := {each for each in near if each is not None} - found)
            found |= new
        return sorted((each for each in found if not each.is_real), key=lambda each: each._number)

    def make_real(self) -> None:
        """Run all the connected operations plainly. Their tensors are then what they are without a fast path."""
        if self.is_real:
            return
        operations = self.connected()[::-1]
        with as_ordinary_code():
            # Each is let go of in turn, so that values which nothing needs any more are freed.
            while operations:
                operations.pop()._fill()

    @property
    def lacks_padding(self) -> bool:
        """Whether running it plainly takes another call of a model."""
        return False

    def watched(self, slot: int, as_input: bool) -> Tensor:
        """The tensor that has a result's gradient, to put a hook on or, `as_input`, to give to `autograd.grad`."""
        return self.results[slot]

    def can_hand_over(self, slot: int) -> bool:
        """Whether a result behaves in every way as the tensor that it stands for."""
        return True

    def _fill(self) -> None:
        with self._modes.restored():
            self.graph.clear()
            if self._is_view:
                values = [self._call[0](*(each.detach() for each in self._operands()))]
            else:
                values = list(self._run())
                self.graph.finish(values)
        for result, value in zip(self.results, values, strict=False):
            result.data = value.detach() if self._is_view else value.detach().contiguous()
        self._call, self._parents, self.is_real = None, [], True

    def _run(self) -> Sequence[Tensor]:
        values = self._call[0](*map(self.graph.stand_in, self._operands()))
        return [values] if isinstance(values, Tensor) else list(values)

    def _operands(self) -> list[Tensor]:
        return [each.tensor if isinstance(each, Result) else each for each in self._call[1]]
