"""The value of a `StepTerm`, and its gradient for each micro-batch (Gao et al., 2021, gradient caching)."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor

from ...errors import LossError
from ...losses.base import Batch
from ...losses.precision import widened
from ...losses.term import StepTerm
from ..batches import count_rows
from ..processes import gather_uneven


def rows_of(name: str, term: StepTerm, batch: Batch, counts: bool) -> list[Tensor]:
    """The term's tensors in the precision of a loss. They have no rows if the micro-batch doesn't count."""
    rows = count_rows(batch)
    for tensor in term.tensors:
        if tensor.shape[:1] != (rows,):
            raise LossError(
                f"The StepTerm {name!r} has a tensor of shape {tuple(tensor.shape)}, but the batch has {rows} rows. "
                "Pass only tensors with a row for each example, and let the function read anything else by itself."
            )
    return [(widened(each) if each.is_floating_point() else each)[: rows if counts else 0] for each in term.tensors]


class JoinedTerm:
    """One `StepTerm` over all the micro-batches and processes of a step.

    Args:
        parts: The term's tensors for each micro-batch of this process. Only those of the first have a graph.
        accelerator: With one, the rows of its other processes are joined too.
        draws: The block to call the function in, which gives every process the same random numbers.

    Attributes:
        value: The function's result, and the first micro-batch's share. Its graph leads to that micro-batch's rows and
            to any parameter that the function reads.
    """

    def __init__(
        self,
        name: str,
        term: StepTerm,
        parts: Sequence[Sequence[Tensor]],
        accelerator: Accelerator | None,
        draws: AbstractContextManager[None],
    ) -> None:
        self._name, self._accelerator = name, accelerator
        first, *later = parts
        later = [
            [_leaf(tensor, like.requires_grad) for tensor, like in zip(part, first, strict=True)] for part in later
        ]
        own = [[self._for_averaging(tensor) for tensor in part] for part in (first, *later)]
        joined = [self._join(column) for column in zip(*own, strict=True)]
        with draws:
            value = term.fn(*joined)
        if not isinstance(value, Tensor) or value.ndim:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise LossError(f"The function of the StepTerm {name!r} returned {found}. It must return a 0-dim tensor.")
        self.value = widened(value)

        leaves = [tensor for part in later for tensor in part if tensor.requires_grad]
        if leaves and value.requires_grad:
            gradients = iter(torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True))
        else:
            gradients = map(torch.zeros_like, leaves)
        self._gradients = [[next(gradients) if tensor.requires_grad else None for tensor in part] for part in later]

    def later_share(self, position: int, tensors: Sequence[Tensor]) -> Tensor:
        """A zero whose gradient is the term's, for the micro-batch at `position`, which isn't the first."""
        share = tensors[0].new_zeros((), dtype=torch.float32)
        for tensor, gradient in zip(tensors, self._gradients[position - 1], strict=True):
            if gradient is not None:
                share = share + ((tensor - tensor.detach()) * gradient).sum()
            elif tensor.requires_grad:
                raise LossError(
                    f"A tensor of the StepTerm {self._name!r} has a gradient in only some micro-batches of a step. "
                    "Compute it in the same way for each."
                )
        return share

    def _for_averaging(self, tensor: Tensor) -> Tensor:
        """The engine averages gradients over the processes, but only this one has the gradient of these rows."""
        if self._accelerator is None or not tensor.requires_grad:
            return tensor
        return tensor.detach() + int(self._accelerator.num_processes) * (tensor - tensor.detach())

    def _join(self, own: Sequence[Tensor]) -> Tensor:
        """The rows in the order in which one process would have loaded them, padded with zeros to one shape."""
        pieces = list(own)
        if self._accelerator is not None:
            everyone = gather_uneven(own, self._accelerator)
            everyone[self._accelerator.process_index] = pieces
            pieces = [piece for micro_batch in zip(*everyone, strict=True) for piece in micro_batch]
        sizes = [max(sides) for sides in zip(*(piece.shape[1:] for piece in pieces), strict=True)]
        return torch.cat([_padded(piece, sizes) for piece in pieces])


def _leaf(tensor: Tensor, requires_grad: bool) -> Tensor:
    return tensor.detach().requires_grad_(requires_grad)


def _padded(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
    lacking = [size - side for size, side in zip(sizes, tensor.shape[1:], strict=True)]
    return F.pad(tensor, [end for count in reversed(lacking) for end in (0, count)]) if any(lacking) else tensor
